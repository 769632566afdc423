/* What the exported functions hand to the rest of the interposer. */
#ifndef LEXFS_ENTRY_H
#define LEXFS_ENTRY_H

#include <stdbool.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

/* Every interposed function takes at most six integers or pointers, which travel in registers. Passing all
 * six on whole keeps a program of another MPI working, whose handles are wider than this one's. */
typedef intptr_t word;
typedef int mpi_function(word, word, word, word, word, word);
_Static_assert(sizeof(word) == 8, "an MPI_Offset must fit in a register");

enum { READ = 0, WRITE = 1, AT = 2, ALL = 4, LARGE = 8, NONBLOCKING = 16, BEGIN = 32 };

struct call {
  word arg[6];
  unsigned how; /* which of the reads and writes it is */
  mpi_function *library;
};

/* transfer_arguments returns the buffer, count, datatype, and status or request of a read or write. */
static inline word *transfer_arguments(struct call *c) { return c->arg + (c->how & AT ? 2 : 1); }

static inline int forward(const struct call *c) {
  return c->library(c->arg[0], c->arg[1], c->arg[2], c->arg[3], c->arg[4], c->arg[5]);
}

typedef int handler(struct call *);
handler on_open, on_delete, on_close, on_sync, on_get_amode, on_set_view, on_set_info, on_seek, on_transfer,
    on_split_end;

/* next_symbol returns what the program would have got for name without the interposer. */
void *next_symbol(const char *name);
/* object_of returns the path of the program or library that holds an address, or "". */
const char *object_of(void *address);

/* library_bind tells whether the process runs the MPI that the interposer was built for, and reports it if not. */
bool library_bind(void);
/* library_symbol returns the bound MPI's own definition of name, past any profiler's. */
void *library_symbol(const char *name);
/* first_rank tells whether this process should speak for the job. It makes no MPI call. */
bool first_rank(void);

#pragma GCC visibility pop
#endif
