// Counts the bytes that a rank sends and receives on each kind of Strata's MPI communicators, through MPI's
// profiling interface. Load it with LD_PRELOAD. At the end, each rank writes MESSAGE_METER.RANK as JSON.

#include <mpi.h>

#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <map>
#include <mutex>
#include <string>

namespace {

struct Meter {
  std::mutex mutex;
  std::map<std::string, int64_t> bytes;  // by the communicator's name
};

Meter& meter() {
  static Meter only;
  return only;
}

void count(const std::string& name, int bytes) {
  const std::lock_guard lock(meter().mutex);
  meter().bytes[name] += bytes;
}

void count(MPI_Comm comm, int bytes) {
  char name[MPI_MAX_OBJECT_NAME] = "";
  int length = 0;
  PMPI_Comm_get_name(comm, name, &length);
  count(name, bytes);
}

}  // namespace

// Strata sends everything as MPI_BYTE.
// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name): MPI's
// names.
extern "C" {

int MPI_Issend(const void* data, int bytes, MPI_Datatype type, int peer, int tag, MPI_Comm comm,
               MPI_Request* request) {
  count(comm, bytes);
  return PMPI_Issend(data, bytes, type, peer, tag, comm, request);
}

int MPI_Isend(const void* data, int bytes, MPI_Datatype type, int peer, int tag, MPI_Comm comm,
              MPI_Request* request) {
  count(comm, bytes);
  return PMPI_Isend(data, bytes, type, peer, tag, comm, request);
}

int MPI_Irecv(void* data, int bytes, MPI_Datatype type, int peer, int tag, MPI_Comm comm,
              MPI_Request* request) {
  count(comm, bytes);
  return PMPI_Irecv(data, bytes, type, peer, tag, comm, request);
}

int MPI_Mrecv(void* data, int bytes, MPI_Datatype type, MPI_Message* message, MPI_Status* status) {
  count("heartbeats", bytes);  // nothing else is probed for
  return PMPI_Mrecv(data, bytes, type, message, status);
}

int MPI_Finalize() {
  int rank = 0;
  PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
  if (const char* path = std::getenv("MESSAGE_METER")) {
    std::ofstream file(std::string(path) + "." + std::to_string(rank));
    const char* separator = "{";
    for (const auto& [name, bytes] : meter().bytes) {
      file << separator << '"' << name << "\": " << bytes;
      separator = ", ";
    }
    file << "}\n";
  }
  return PMPI_Finalize();
}
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
