"""The MPI calls that move data between ranks. They know layouts, but not graphs."""
