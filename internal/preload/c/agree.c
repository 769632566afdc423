/* Agreement among ranks.
 *
 * MPICH has only some 2,000 communicators, and the library takes one for each open file. So all files with the
 * same ranks share one more. Threads may use those files in any order, which collective calls would not
 * allow, so the ranks exchange messages under a tag for each file. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "interposer.h"

enum { TAGS = 32768 }; /* as many as every MPI has */

struct group {
  struct group *next;
  MPI_Comm comm;
  int rank, ranks, files;
  int64_t serial; /* given by its rank 0, and the same on every rank */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards what follows, and each group's next and files */
static struct group *groups;
static int64_t last_serial;
static bool tag_taken[TAGS]; /* by the files of which this process is rank 0 */

static const int64_t SPIN_NS = 200000, LONGEST_NAP_NS = 1000000, LATE_NS = 30000000000;

static int64_t now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * 1000000000LL + t.tv_nsec;
}

/* MPI's own waits spin, which would take the cores that the daemon needs to serve the slower ranks. So this
 * naps, for a small part of the time that it has already waited. */
static bool await(MPI_Request *request, const char *late_warning) {
  int done = 0;
  for (int64_t start = now(); mpi.Test(request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && !done;) {
    int64_t waited = now() - start, nap = waited / 16;
    if (waited < SPIN_NS) continue;
    nanosleep(&(struct timespec){.tv_nsec = nap < LONGEST_NAP_NS ? nap : LONGEST_NAP_NS}, NULL);
    if (late_warning && waited > LATE_NS) {
      fputs(late_warning, stderr);
      late_warning = NULL;
    }
  }
  return done;
}

static const char LATE[] =
    "lexfs: MPI_File_open is still waiting for other ranks. If some of them run without the interposer it will "
    "wait for ever: every rank needs LD_PRELOAD (mpirun -x LD_PRELOAD), and every node must see that file\n";

static bool vote(MPI_Comm comm, int64_t *values, int n, const char *late_warning) {
  MPI_Request request;
  int ranks = 0;
  mpi.Comm_size(comm, &ranks);
  return ranks == 1 ||
         (mpi.Iallreduce(MPI_IN_PLACE, values, n, mpi.int64, mpi.max, comm, &request) == MPI_SUCCESS && await(&request, late_warning));
}

bool agree_on_open(MPI_Comm comm, int64_t *values, int n) { return vote(comm, values, n, LATE); }

/* In each round a rank hears from one twice as far behind as the last, and so in the end from all. */
int agree(const struct channel *c, int value) {
  const struct group *g = c->group;
  int64_t largest = value, heard;
  for (int64_t step = 1; g && step < g->ranks; step *= 2) {
    MPI_Request in, out;
    if (mpi.Irecv(&heard, 1, mpi.int64, (g->rank + g->ranks - step) % g->ranks, c->tag, g->comm, &in) != MPI_SUCCESS ||
        mpi.Isend(&largest, 1, mpi.int64, (g->rank + step) % g->ranks, c->tag, g->comm, &out) != MPI_SUCCESS ||
        !await(&in, NULL) || !await(&out, NULL))
      return MPI_ERR_OTHER;
    if (heard > largest) largest = heard;
  }
  return largest;
}

/* join counts one more file in the newest group that has comm's ranks, if there is one. */
static struct group *join(MPI_Comm comm) {
  pthread_mutex_lock(&lock);
  struct group *g = groups;
  for (int likeness; g && (mpi.Comm_compare(comm, g->comm, &likeness) != MPI_SUCCESS || likeness != MPI_CONGRUENT);) g = g->next;
  if (g) g->files++;
  pthread_mutex_unlock(&lock);
  return g;
}

static void leave(struct group *g) {
  pthread_mutex_lock(&lock);
  bool last = g && --g->files == 0;
  struct group **link = &groups;
  while (last && *link != g) link = &(*link)->next;
  if (last) *link = g->next;
  pthread_mutex_unlock(&lock);
  if (!last) return;
  mpi.Comm_free(&g->comm);
  free(g);
}

/* take_serial returns a new number whose remainder is a free tag, or 0. Tags are used in turn, so that one is
 * not taken again while slower ranks still close the file that had it. */
static int64_t take_serial(void) {
  int64_t serial = 0;
  pthread_mutex_lock(&lock);
  for (int tries = 0; !serial && tries < TAGS; tries++)
    if (!tag_taken[++last_serial % TAGS]) serial = last_serial;
  if (serial) tag_taken[serial % TAGS] = true;
  pthread_mutex_unlock(&lock);
  return serial;
}

static void free_tag(int tag) {
  pthread_mutex_lock(&lock);
  tag_taken[tag] = false;
  pthread_mutex_unlock(&lock);
}

bool channel_open(struct channel *c, MPI_Comm comm) {
  int rank = 0, ranks = 0;
  mpi.Comm_rank(comm, &rank);
  mpi.Comm_size(comm, &ranks);
  if (ranks == 1) return true;

  /* Another thread may be closing the group's last file, so the ranks share it only if all still have it. */
  struct group *old = join(comm), *new = malloc(sizeof *new);
  int64_t serial = rank == 0 ? take_serial() : 0, found = old ? old->serial : 0, votes[] = {serial, !new, found, ~found};
  bool possible = vote(comm, votes, 4, NULL) && votes[0] && !votes[1];
  c->tag = votes[0] % TAGS;
  if (possible && old && votes[2] == ~votes[3]) {
    free(new);
    c->group = old;
    return true;
  }
  leave(old);
  MPI_Comm copy;
  if (!possible || mpi.Comm_dup(comm, &copy) != MPI_SUCCESS) {
    if (serial) free_tag(serial % TAGS);
    free(new);
    return false;
  }
  pthread_mutex_lock(&lock);
  *new = (struct group){.next = groups, .comm = copy, .rank = rank, .ranks = ranks, .files = 1, .serial = votes[0]};
  c->group = groups = new;
  pthread_mutex_unlock(&lock);
  return true;
}

void channel_close(struct channel *c) {
  if (c->group && c->group->rank == 0) free_tag(c->tag);
  leave(c->group);
}
