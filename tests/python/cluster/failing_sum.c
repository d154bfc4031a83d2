// Preloaded, this fails the first rank's sums while the file that FAIL_SUMS_IF names exists.
#include <mpi.h>
#include <stdlib.h>
#include <unistd.h>

int MPI_Allreduce(const void* sendbuf, void* recvbuf, int count, MPI_Datatype datatype, MPI_Op op,
                  MPI_Comm comm) {
  int rank = 0;
  MPI_Comm_rank(comm, &rank);
  if (rank == 0 && access(getenv("FAIL_SUMS_IF"), F_OK) == 0) return MPI_ERR_OTHER;
  return PMPI_Allreduce(sendbuf, recvbuf, count, datatype, op, comm);
}
