/* Preloaded into the ranks, so that one that waits leaves the cores to the daemons. It naps now and then, since
 * a real yield comes straight back. Open MPI yields when a poll finds nothing, and Debian's MPICH is made to. */
#include <dlfcn.h>
#include <sched.h>
#include <time.h>

int sched_yield(void) {
  static __thread unsigned calls;
  if (++calls % 16 == 0) nanosleep(&(struct timespec){.tv_nsec = 200000}, NULL);
  return 0;
}

unsigned ucp_worker_progress(void *worker) {
  static unsigned (*progress)(void *);
  if (!progress) progress = (unsigned (*)(void *))dlsym(dlopen("libucp.so.0", RTLD_LAZY), "ucp_worker_progress");
  unsigned events = progress(worker);
  if (events == 0) sched_yield();
  return events;
}
