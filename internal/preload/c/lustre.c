/* What programs that expect Lustre say to MPI-IO: a driver's prefix, and striping hints. The library sees only
 * FUSE, where its Lustre driver cannot work and its generic one drops the hints. */
#define _GNU_SOURCE
#include <errno.h>
#include <fnmatch.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "interposer.h"

static const char GENERIC[] = "ufs:", LAYOUT[] = "lustre.lov";

/* All but the first two drivers make calls that only their own filesystem answers. */
static const char *const prefixes[] = {GENERIC, "nfs:", "lustre:", "gpfs:", "xfs:", "panfs:"};
enum { NO_PREFIX = -1, FIRST_SPECIAL = 2 };

static int prefix_of(const char *name) {
  for (size_t i = 0; i < sizeof prefixes / sizeof *prefixes; i++)
    if (strncasecmp(name, prefixes[i], strlen(prefixes[i])) == 0) return i;
  return NO_PREFIX;
}

static const char *without_prefix(const char *name) { return prefix_of(name) == NO_PREFIX ? name : strchr(name, ':') + 1; }

/* ROMIO strips a prefix, and OMPIO takes it as part of the name. */
const char *opened_path(const char *name) {
  const char *stripped = without_prefix(name);
  if (stripped == name || access(name, F_OK) != 0) return stripped;
  return access(stripped, F_OK) != 0 ? name : NULL;
}

static const char *directory_of(const char *path, char buffer[PATH_MAX]) {
  snprintf(buffer, PATH_MAX, "%s", path);
  return dirname(buffer);
}

int forward_to_generic_driver(struct call *c, int name_index) {
  static const char FORCE[] = "ROMIO_FSTYPE_FORCE"; /* in some versions it overrides even a prefix */
  char directory[PATH_MAX], generic[sizeof GENERIC + PATH_MAX];
  const char *name = (const char *)c->arg[name_index], *force = getenv(FORCE);
  if (!name || !mpi.romio) return forward(c);
  const char *path = without_prefix(name);
  bool prefixed = prefix_of(name) >= FIRST_SPECIAL, forced = force && prefix_of(force) >= FIRST_SPECIAL;
  if (!(prefixed || forced) || strlen(path) >= PATH_MAX || !on_fuse(access(path, F_OK) == 0 ? path : directory_of(path, directory)))
    return forward(c);
  snprintf(generic, sizeof generic, "%s%s", GENERIC, path);
  if (prefixed) c->arg[name_index] = (word)generic;
  if (forced) setenv(FORCE, GENERIC, 1);
  int rc = forward(c);
  if (forced) setenv(FORCE, force, 1); /* glibc never frees a value that it replaces */
  return rc;
}

int on_delete(struct call *c) { return forward_to_generic_driver(c, 0); }

struct hints {
  long long factor, unit;
};

/* take keeps the first value that it is given for each hint. */
static void take(struct hints *h, const char *key, const char *value) {
  if (strcmp(key, "striping_factor") == 0 && !h->factor) h->factor = atoll(value);
  if (strcmp(key, "striping_unit") == 0 && !h->unit) h->unit = atoll(value);
}

static void take_from_info(struct hints *h, MPI_Info info, const char *key) {
  char value[32];
  int found = 0;
  if (info && info != mpi.no_info && mpi.Info_get(info, key, sizeof value - 1, value, &found) == MPI_SUCCESS && found) take(h, key, value);
}

/* Cray's variable is PATTERN:key=value:key=value, with commas between patterns. */
static void take_from_cray(struct hints *h, const char *name) {
  const char *variable = getenv("MPICH_MPIIO_HINTS");
  char *copy = variable ? strdup(variable) : NULL;
  for (char *rest = copy, *list; (list = strsep(&rest, ","));) {
    if (fnmatch(strsep(&list, ":"), name, 0) != 0) continue;
    for (char *value; (value = strsep(&list, ":"));) {
      const char *key = strsep(&value, "=");
      if (value) take(h, key, value);
    }
  }
  free(copy);
}

static void take_from_romio(struct hints *h) {
  const char *path = getenv("ROMIO_HINTS");
  FILE *file = path ? fopen(path, "re") : NULL;
  if (!file && !(file = fopen("/etc/romio-hints", "re"))) return;
  for (char line[256], key[32], value[32]; fgets(line, sizeof line, file);)
    if (sscanf(line, "%31s %31s", key, value) == 2) take(h, key, value);
  fclose(file);
}

/* Lustre's lov_user_md_v1. A size or count of 0 leaves it to the directory. */
struct layout {
  uint32_t magic, pattern;
  uint64_t identity[2];
  uint32_t size;
  uint16_t count, first_ost;
};

enum { MAGIC_V1 = 0x0BD10BD0, GRANULE = 64 << 10, MOST_GRANULES = 0xFFFF, MOST_STRIPES = 2000, EVERY_OST = 0xFFFF, ANY_OST = 0xFFFF };

/* layout_for returns the nearest layout that Lustre allows. */
static struct layout layout_for(struct hints h) {
  long long granules = h.unit > 0 ? (h.unit - 1) / GRANULE + 1 : 0;
  return (struct layout){.magic = MAGIC_V1, .first_ost = ANY_OST,
                         .size = (granules < MOST_GRANULES ? granules : MOST_GRANULES) * GRANULE,
                         .count = h.factor < 0 ? EVERY_OST : h.factor < MOST_STRIPES ? h.factor : MOST_STRIPES};
}

/* A file that mknod has made has no layout until it is given one or opened for writing. */
enum striping create_striped(const char *name, MPI_Info info) {
  if (!name) return NOT_STRIPED;
  struct hints h = {0};
  take_from_cray(&h, name);
  take_from_info(&h, info, "striping_factor");
  take_from_info(&h, info, "striping_unit");
  if (mpi.romio) take_from_romio(&h);
  if (h.factor == 0 && h.unit <= 0) return NOT_STRIPED;

  char buffer[PATH_MAX];
  const char *path = mpi.romio ? without_prefix(name) : name, *directory = directory_of(path, buffer);
  if (!on_fuse(directory) || getxattr(directory, LAYOUT, NULL, 0) < 0) return NOT_STRIPED;
  struct layout layout = layout_for(h);
  bool made = mknod(path, S_IFREG | 0666, 0) == 0;
  if (made && setxattr(path, LAYOUT, &layout, sizeof layout, 0) == 0) return STRIPED;
  /* As on Lustre, a file that exists keeps its layout. EPERM is the answer for a block name, which has none. The
   * library will meet any other error itself. */
  if (!made && errno != EPERM) return NOT_STRIPED;
  fprintf(stderr, "lexfs: cannot give %s the striping_factor and striping_unit that its hints ask for: %s; drop the hints, and "
                  "give lexfs --stripe-count and --stripe-size\n", path, strerror(errno));
  if (made) unlink(path);
  return REFUSED;
}
