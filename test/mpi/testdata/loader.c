/* Loads MPI as Python does, late and with RTLD_LOCAL. usage: loader MODULE ARGUMENTS... */
#include <dlfcn.h>
#include <stdio.h>

int main(int argc, char **argv) {
  void *module = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
  if (!module) return fprintf(stderr, "%s\n", dlerror()), 1;
  return ((int (*)(int, char **))dlsym(module, "main"))(argc - 1, argv + 1);
}
