"""`python -m mpipar.train`."""

from mpipar.train import main, train

if __name__ == "__main__":
    main(train)
