/* Moving packed bytes to and from the daemon, with no MPI in it. */
#ifndef LEXFS_DOOR_H
#define LEXFS_DOOR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#pragma GCC visibility push(hidden)

/* door_move is pwrite or pread, except that signals do not interrupt it. It uses the side door where it can,
 * and otherwise the mount. It may move fewer bytes than n. */
ssize_t door_move(int fd, bool writing, char *bytes, int64_t n, int64_t at);

/* door_hang_up closes the connections that no transfer is using. */
void door_hang_up(void);

#pragma GCC visibility pop
#endif
