/* Makes the system calls that lfs and its library make.
 *
 *   lfs setstripe PATH COUNT KIB     as lfs setstripe -c COUNT -S KIBk PATH
 *   lfs setstripe-E PATH COUNT KIB   as lfs setstripe -E KIBk -c 1 -E -1 -c COUNT PATH
 *   lfs getstripe PATH               as lfs getstripe -d PATH
 *   lfs header PATH                  as a program that has room only for a plain layout's header
 *   lfs copy PATH OTHER              as cp -a, which copies the attribute
 *   lfs unset PATH                   as a program that puts off the layout, and then writes without one
 */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/xattr.h>
#include <unistd.h>

#define SETSTRIPE _IOW('f', 154, long)
#define GETSTRIPE _IOW('f', 155, long)
#define GETFILESTRIPE _IOWR('i', 21, void *)
enum { DELAY_CREATE = O_NOCTTY | O_ASYNC, PLAIN = 0x0BD10BD0, COMPOSITE = 0x0BD60BD0 };

struct plain {
  uint32_t magic, pattern;
  uint64_t identity[2];
  uint32_t size;
  uint16_t count, first;
};

struct composite {
  uint32_t magic, size, generation;
  uint16_t flags, count, padding[8];
  struct {
    uint32_t id, flags;
    uint64_t start, end;
    uint32_t offset, size, padding[4];
  } entries[2];
  struct plain bodies[2];
};

static union {
  struct plain plain;
  struct composite composite;
  char bytes[64 << 10];
} layout;

static int must(int result, const char *what) {
  if (result < 0) err(1, "%s", what);
  return result;
}

static int create(const char *path) {
  int fd = open(path, O_CREAT | O_WRONLY | DELAY_CREATE, 0666);
  return must(fd < 0 && errno == EISDIR ? open(path, O_DIRECTORY | O_RDONLY | DELAY_CREATE) : fd, "open");
}

static struct plain request(int count, int kib) { return (struct plain){.magic = PLAIN, .size = kib << 10, .count = count, .first = 0xFFFF}; }

static void print_layout(void) {
  if (layout.plain.magic == COMPOSITE) printf("%d components\n", layout.composite.count);
  else printf("%dx%dK\n", layout.plain.count, layout.plain.size >> 10);
}

static void set_composite(const char *path, int count, int kib) {
  const uint32_t first = offsetof(struct composite, bodies), each = sizeof(struct plain);
  struct composite c = {.magic = COMPOSITE, .size = sizeof c, .count = 2, .bodies = {request(1, kib), request(count, kib)},
                        .entries = {{.end = kib << 10, .offset = first, .size = each},
                                    {.start = kib << 10, .end = -1, .offset = first + each, .size = each}}};
  must(fsetxattr(create(path), "lustre.lov", &c, sizeof c, 0), "setstripe");
}

static void get(char *path) {
  int dir = open(path, O_RDONLY | O_DIRECTORY);
  if (dir < 0) strcpy(layout.bytes, strrchr(path, '/') + 1);
  must(dir >= 0 ? ioctl(dir, GETSTRIPE, &layout) : ioctl(open(dirname(path), O_RDONLY | O_DIRECTORY), GETFILESTRIPE, &layout), "getstripe");
  print_layout();
}

static void get_header(const char *path) {
  memset(&layout, 1, sizeof layout);
  layout.plain = request(0, 0);
  must(ioctl(open(path, O_RDONLY), GETSTRIPE, &layout), "getstripe");
  if (layout.bytes[sizeof layout.plain] != 1) errx(1, "the reply overran the header");
  print_layout();
}

int main(int argc, char **argv) {
  char *verb = argv[1], *path = argv[2];
  int count = argc > 4 ? atoi(argv[3]) : 0, kib = argc > 4 ? atoi(argv[4]) : 0;
  layout.plain = request(count, kib);
  if (strcmp(verb, "setstripe") == 0) must(ioctl(create(path), SETSTRIPE, &layout), verb);
  else if (strcmp(verb, "setstripe-E") == 0) set_composite(path, count, kib);
  else if (strcmp(verb, "unset") == 0) return write(count = create(path), "x", 1) != 1 || close(count) != 0;
  else if (strcmp(verb, "header") == 0) get_header(path);
  else if (strcmp(verb, "copy") == 0) must(setxattr(argv[3], "lustre.lov", &layout, must(getxattr(path, "lustre.lov", &layout, sizeof layout), verb), 0), verb);
  else memset(&layout, 0, sizeof layout), get(path);
  return 0;
}
