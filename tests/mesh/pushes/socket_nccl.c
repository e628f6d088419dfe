/* A stand-in for NCCL where there is no card: its ABI, on host memory, over loopback sockets.
 *
 * It keeps two of NCCL's vices, which a receiver has to cope with. Sizes are never compared, and a
 * rank whose sender has died waits for ever. Every call blocks, and all data goes through rank 0.
 */
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { SUCCESS = 0, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, FLOAT32 = 7, SUM = 0 };
static const size_t ITEM_BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

typedef union {
    char internal[128];
    struct { struct sockaddr_in address; int listener; } root;
} ncclUniqueId;
typedef struct { int rank, size, sockets[]; } Comm; /* rank 0 has one to each; the others, to it */

static int give(int peer, const void *data, size_t left) {
    for (ssize_t sent; left; data = (const char *)data + sent, left -= sent)
        if ((sent = send(peer, data, left, MSG_NOSIGNAL)) < 0) return SYSTEM_ERROR;
    return SUCCESS;
}

static void take(int peer, void *data, size_t left) {
    for (ssize_t got; left; data = (char *)data + got, left -= got)
        if ((got = recv(peer, data, left, 0)) <= 0) for (;;) pause();
}

static int eager(int peer) {
    setsockopt(peer, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    return peer;
}

int ncclGetVersion(int *version) { return *version = 22809, SUCCESS; }

const char *ncclGetErrorString(int status) {
    return status == INVALID_ARGUMENT ? "invalid argument" : "unhandled system error";
}

int ncclGetUniqueId(ncclUniqueId *id) {
    memset(id, 0, sizeof *id);
    struct sockaddr *address = (struct sockaddr *)&id->root.address;
    socklen_t length = sizeof id->root.address;
    id->root.address.sin_family = AF_INET;
    id->root.address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    int listener = id->root.listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    int failed = bind(listener, address, length) || listen(listener, 64);
    return failed || getsockname(listener, address, &length) ? SYSTEM_ERROR : SUCCESS;
}

int ncclCommInitRank(Comm **out, int size, ncclUniqueId id, int rank) {
    if (rank < 0 || rank >= size) return INVALID_ARGUMENT;
    Comm *comm = *out = calloc(1, sizeof(Comm) + size * sizeof(int));
    comm->rank = rank, comm->size = size;
    if (rank) {
        int root = comm->sockets[0] = eager(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
        if (connect(root, (struct sockaddr *)&id.root.address, sizeof id.root.address))
            return SYSTEM_ERROR;
        return give(root, comm, sizeof(Comm));
    }
    for (int joined = 1; joined < size; joined++) {
        Comm other;
        int peer = eager(accept(id.root.listener, NULL, NULL));
        if (peer < 0) return SYSTEM_ERROR;
        take(peer, &other, sizeof other);
        if (other.size != size || comm->sockets[other.rank]) return INVALID_ARGUMENT;
        comm->sockets[other.rank] = peer;
    }
    close(id.root.listener);
    return SUCCESS;
}

int ncclBroadcast(const void *from, void *to, size_t count, int type, int root, Comm *comm,
                  void *stream) {
    if (type < 0 || type > 11 || root < 0 || root >= comm->size) return INVALID_ARGUMENT;
    size_t bytes = count * ITEM_BYTES[type];
    if (comm->rank != root) take(comm->sockets[comm->rank ? 0 : root], to, bytes);
    else if (from != to) memmove(to, from, bytes);
    if (comm->rank) return comm->rank == root ? give(comm->sockets[0], to, bytes) : SUCCESS;
    for (int peer = 1; peer < comm->size; peer++)
        if (peer != root && give(comm->sockets[peer], to, bytes)) return SYSTEM_ERROR;
    return SUCCESS;
}

/* Only vLLM's warm-up: the sum of one float. */
int ncclAllReduce(const float *from, float *to, size_t count, int type, int op, Comm *comm,
                  void *stream) {
    if (count != 1 || type != FLOAT32 || op != SUM) return INVALID_ARGUMENT;
    float sum = *from, term;
    if (comm->rank && give(comm->sockets[0], &sum, sizeof sum)) return SYSTEM_ERROR;
    for (int peer = 1; !comm->rank && peer < comm->size; peer++)
        take(comm->sockets[peer], &term, sizeof term), sum += term;
    return ncclBroadcast(&sum, to, 1, FLOAT32, 0, comm, stream);
}

int ncclCommAbort(Comm *comm) {
    for (int peer = 0; peer < comm->size; peer++)
        if (comm->sockets[peer]) close(comm->sockets[peer]);
    free(comm);
    return SUCCESS;
}

int ncclCommDestroy(Comm *comm) { return ncclCommAbort(comm); }
