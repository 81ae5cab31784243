from mpipar._ir import verify

verify.is_on = True
