"""The only importer of mpi4py: the world, transfers between ranks and failure handling."""
