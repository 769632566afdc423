/* A rank of lexfs bench for the ways that need MPI. group.go describes the conversation, contact.go the
 * file named by the first argument, and the package lattice the data. The second argument is a scratch file. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <mpi.h>
#include <netdb.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

enum { MAX_DIMS = 8 };

static int dims, row_dims, global[MAX_DIMS], grid[MAX_DIMS], start[MAX_DIMS], count[MAX_DIMS];
static long element, lines, run; /* the block is `lines` runs of `run` bytes */
static int rank, nodes, conn = 2;
static MPI_Comm leaders_first; /* all ranks, with the first of each node before the others */
static MPI_Datatype site;
static char *data, *wire, *share;

static void fail(const char *what, const char *cause) {
  dprintf(conn, "failed %s: %s%c", what, cause, 0);
  MPI_Abort(MPI_COMM_WORLD, 1);
  exit(1);
}

static void mpi(int code, const char *what) {
  char cause[MPI_MAX_ERROR_STRING];
  int length;
  if (code == MPI_SUCCESS) return;
  MPI_Error_string(code, cause, &length);
  fail(what, cause);
}

static void *allocate(long n) {
  void *p = malloc(n + 1);
  if (!p) fail("malloc", strerror(errno));
  return p;
}

/* Where part i of n things starts, when the first parts get one more. */
static long part_start(long n, long parts, long i) { return i * (n / parts) + (i < n % parts ? i : n % parts); }

static long part_of(long n, long parts, long at) {
  long size = n / parts, longer = n % parts * (size + 1);
  return at < longer ? at / (size + 1) : n % parts + (at - longer) / size;
}

/* The index, among the lines of a box of size `outer`, of a line of the box at `first` inside it. */
static long line_in(const int *outer, const int *first, const int *size, long line) {
  long index = 0, step = 1;
  for (int d = 1; d < dims; step *= outer[d], line /= size[d], d++) index += (first[d] + line % size[d]) * step;
  return index;
}

static long line_offset(const int *first, const int *size, long line) {
  return (line_in(global, first, size, line) * global[0] + first[0]) * element;
}

static void generate(char *p, long n, long off) {
  while (n > 0) {
    uint64_t word = (off / 8 + 1) * 0x9E3779B97F4A7C15ull;
    long step = off % 8 == 0 && n >= 8 ? 8 : 1;
    word ^= word >> 29;
    if (step == 8) memcpy(p, &word, 8);
    else *p = word >> off % 8 * 8;
    p += step, off += step, n -= step;
  }
}

static void check(void) {
  char *want = allocate(run), cause[80];
  for (long line = 0; line < lines; line++) {
    long off = line_offset(start, count, line);
    generate(want, run, off);
    if (!memcmp(want, data + line * run, run)) continue;
    snprintf(cause, sizeof cause, "the run at offset %ld of the array is wrong", off);
    fail("check", cause);
  }
  free(want);
}

static void transfer(int fd, int writing, char *p, long n, long off) {
  while (n > 0) {
    ssize_t done = writing ? pwrite(fd, p, n, off) : pread(fd, p, n, off);
    if (done < 0 && errno == EINTR) continue;
    if (done <= 0) fail(writing ? "pwrite" : "pread", done ? strerror(errno) : "the file is short");
    p += done, off += done, n -= done;
  }
}

/* Moves n lines of a box, from line `from` on, with one call for each stretch that the file has in one piece. */
static void transfer_lines(int fd, int writing, char *p, const int *first, const int *size, long from, long n) {
  long length = size[0] * element;
  for (long i = 0, joined; i < n; i += joined) {
    long off = line_offset(first, size, from + i);
    for (joined = 1; i + joined < n && line_offset(first, size, from + i + joined) == off + joined * length;) joined++;
    transfer(fd, writing, p + i * length, joined * length, off);
  }
}

/* A row is the ranks that differ only in the fastest row_dims dimensions. Together they hold a box of whole
 * lines, and they trade runs until each has a share of those lines, in the file's order. */
static void two_phase(int fd, int writing) {
  if (row_dims == 0) {
    transfer_lines(fd, writing, data, start, count, 0, lines);
    return;
  }
  int first[MAX_DIMS], size[MAX_DIMS], inside[MAX_DIMS], peers = 1;
  long total = 1, length = global[0] * element;
  for (int d = 0; d < dims; d++) {
    first[d] = d < row_dims ? 0 : start[d], size[d] = d < row_dims ? global[d] : count[d], inside[d] = start[d] - first[d];
    if (d < row_dims) peers *= grid[d];
    if (d > 0) total *= size[d];
  }
  MPI_Comm row;
  MPI_Comm_split(MPI_COMM_WORLD, rank / peers, rank, &row);
  long from = part_start(total, peers, rank % peers), n = part_start(total, peers, rank % peers + 1) - from;

  /* Counted in sites: what this rank's block has of each peer's share, and each peer's block of this share. */
  int *block_n = calloc(5 * peers, sizeof(int)), *block_at = block_n + peers, *share_n = block_at + peers;
  int *share_at = share_n + peers, *next = share_at + peers;
  for (long line = 0; line < lines; line++) block_n[part_of(total, peers, line_in(size, inside, count, line))] += count[0];
  MPI_Alltoall(block_n, 1, MPI_INT, share_n, 1, MPI_INT, row);
  for (int p = 1; p < peers; p++) {
    block_at[p] = block_at[p - 1] + block_n[p - 1];
    next[p] = share_at[p] = share_at[p - 1] + share_n[p - 1];
  }

  wire = allocate(n * length), share = allocate(n * length);
  if (writing) MPI_Alltoallv(data, block_n, block_at, site, wire, share_n, share_at, site, row);
  else transfer_lines(fd, writing, share, first, size, from, n);
  for (long i = 0; i < n; i++) {
    long peer = 0, step = grid[0], line = from + i;
    for (int d = 1; d < row_dims; step *= grid[d], line /= size[d], d++) peer += part_of(global[d], grid[d], line % size[d]) * step;
    for (int x = 0; x < grid[0]; x++) {
      long at = part_start(global[0], grid[0], x), sites = part_start(global[0], grid[0], x + 1) - at;
      char *ordered = share + i * length + at * element, *packed = wire + next[peer + x] * element;
      memcpy(writing ? ordered : packed, writing ? packed : ordered, sites * element);
      next[peer + x] += sites;
    }
  }
  if (writing) transfer_lines(fd, writing, share, first, size, from, n);
  else MPI_Alltoallv(wire, share_n, share_at, site, data, block_n, block_at, site, row);
  free(block_n);
  MPI_Comm_free(&row);
}

static void by_hand(const char *path, int writing, int durable) {
  int fd = open(path, writing ? O_WRONLY | O_CREAT : O_RDONLY, 0644);
  if (fd < 0 && errno == EEXIST) fd = open(path, O_WRONLY); /* GlusterFS, when two clients race to create */
  if (fd < 0) fail(path, strerror(errno));
  two_phase(fd, writing);
  if (durable && fsync(fd)) fail("fsync", strerror(errno));
  if (close(fd)) fail("close", strerror(errno));
}

static MPI_File open_file(const char *path, int mode, int per_node) {
  MPI_File file;
  MPI_Info hints = MPI_INFO_NULL;
  const char *name = strrchr(path, '/');
  if (strchr(path, ':')) { /* ROMIO would take what comes before a colon for the name of a driver */
    char *dir = strndup(path, name - path);
    if (chdir(dir)) fail(dir, strerror(errno));
    free(dir);
    path = name + 1;
  }
  if (per_node) { /* ROMIO sees one host, and takes its first ranks for aggregators */
    char number[16];
    snprintf(number, sizeof number, "%d", nodes);
    MPI_Info_create(&hints);
    MPI_Info_set(hints, "cb_config_list", "*:*");
    MPI_Info_set(hints, "cb_nodes", number);
  }
  mpi(MPI_File_open(per_node ? leaders_first : MPI_COMM_WORLD, path, mode, hints, &file), "MPI_File_open");
  if (per_node) MPI_Info_free(&hints);
  return file;
}

static void close_file(MPI_File file) {
  mpi(MPI_File_close(&file), "MPI_File_close");
  if (chdir("/")) fail("/", strerror(errno));
}

static void collective(const char *path, int writing, int durable, int per_node) {
  MPI_Datatype view;
  MPI_Type_create_subarray(dims, global, count, start, MPI_ORDER_FORTRAN, site, &view);
  MPI_Type_commit(&view);
  MPI_File file = open_file(path, writing ? MPI_MODE_RDWR | MPI_MODE_CREATE : MPI_MODE_RDONLY, per_node);
  mpi(MPI_File_set_view(file, 0, site, view, "native", MPI_INFO_NULL), "MPI_File_set_view");
  if (writing) mpi(MPI_File_write_all(file, data, lines * count[0], site, MPI_STATUS_IGNORE), "MPI_File_write_all");
  else mpi(MPI_File_read_all(file, data, lines * count[0], site, MPI_STATUS_IGNORE), "MPI_File_read_all");
  if (durable) mpi(MPI_File_sync(file), "MPI_File_sync");
  close_file(file);
  MPI_Type_free(&view);
}

/* Memory is freed in untimed steps only. */
static void step(const char *verb, const char *method, const char *path) {
  int filling = !strcmp(verb, "fill");
  if (filling || !strcmp(verb, "clear")) {
    data = allocate(lines * run);
    memset(data, 0xff, lines * run); /* a compiler would turn zeroing into calloc, which touches no page */
    for (long line = 0; filling && line < lines; line++) generate(data + line * run, run, line_offset(start, count, line));
  } else if (!strcmp(verb, "check")) {
    check();
    free(data), free(wire), free(share);
    data = wire = share = NULL;
  } else {
    int writing = strcmp(verb, "read") != 0, durable = !strcmp(verb, "store");
    if (!strcmp(method, "twophase")) by_hand(path, writing, durable);
    else collective(path, writing, durable, !strcmp(method, "pernode"));
  }
}

/* An application has loaded MPI's modules and connected its ranks long before its first checkpoint. */
static void warm_up(const char *scratch) {
  int ranks;
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  int *words = calloc(2 * ranks, sizeof(int));
  MPI_Alltoall(words, 1, MPI_INT, words + ranks, 1, MPI_INT, MPI_COMM_WORLD);
  free(words);
  int leader = rank == 0 || (rank - 1L) * nodes / ranks != (long)rank * nodes / ranks;
  MPI_Comm_split(MPI_COMM_WORLD, 0, !leader, &leaders_first);
  close_file(open_file(scratch, MPI_MODE_RDWR | MPI_MODE_CREATE, 0));
}

static void join(const char *contact, const char *scratch) {
  char host[256], port[16], token[64], name[256] = "";
  FILE *file = fopen(contact, "r");
  if (!file) fail(contact, strerror(errno));
  if (fscanf(file, "%255s %15s %63s %d %ld %d %d", host, port, token, &nodes, &element, &dims, &row_dims) != 7 || dims > MAX_DIMS)
    fail(contact, "malformed");
  lines = 1;
  for (int d = 0, r = rank; d < dims; r /= grid[d++]) {
    if (fscanf(file, "%d %d", global + d, grid + d) != 2) fail(contact, "malformed");
    start[d] = part_start(global[d], grid[d], r % grid[d]);
    count[d] = part_start(global[d], grid[d], r % grid[d] + 1) - start[d];
    if (d > 0) lines *= count[d];
  }
  fclose(file);
  run = count[0] * element;
  MPI_Type_contiguous(element % 8 ? element : element / 8, element % 8 ? MPI_BYTE : MPI_DOUBLE, &site);
  MPI_Type_commit(&site);
  warm_up(scratch);

  struct addrinfo *address, stream = {.ai_socktype = SOCK_STREAM};
  if (getaddrinfo(host, port, &stream, &address)) fail(host, "not an address");
  int fd = socket(address->ai_family, SOCK_STREAM, 0);
  if (fd < 0 || connect(fd, address->ai_addr, address->ai_addrlen)) fail(host, strerror(errno));
  freeaddrinfo(address);
  gethostname(name, sizeof name - 1);
  dprintf(conn = fd, "%s %d %s%c", token, rank, name, 0);
}

static long cpu_time(void) {
  struct timespec now;
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
  return now.tv_sec * 1000000000 + now.tv_nsec;
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  if (argc != 3) fail(argv[0], "only lexfs bench runs this program");
  join(argv[1], argv[2]);

  FILE *orders = fdopen(conn, "r");
  char *order = NULL;
  size_t room = 0;
  while (getdelim(&order, &room, 0, orders) > 0) {
    char *path = order, *verb = strsep(&path, " "), *method = strsep(&path, " ");
    long before = cpu_time();
    step(verb, method, path);
    dprintf(conn, "ok %ld%c", cpu_time() - before, 0);
  }
  MPI_Finalize();
  return 0;
}
