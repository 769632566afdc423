package preload

import (
	"context"
	"debug/elf"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
)

var (
	systemLibrary = regexp.MustCompile(`^(lib(c|dl|pthread|m|rt|gcc_s|atomic)\.|ld[-.6])`)
	mpiLibrary    = regexp.MustCompile(`mpi|darshan`)
)

// link makes a library that brings no MPI with it, since it is loaded into programs with another MPI or none.
// The interposer names no symbol of MPI, so --as-needed is enough for most wrappers. But Cray's cc and Darshan
// turn that off, and then a plain compiler must link it.
func (cc compiler) link(ctx context.Context, work string, objects []string) (string, error) {
	own, extra, err := cc.linkAs(ctx, work, "wrapped.so", objects)
	if err != nil || len(extra) == 0 {
		return own, err
	}
	for _, name := range []string{"gcc", "clang", "cc"} {
		path, more, err := compiler{name, "-Wl,-z,defs"}.linkAs(ctx, work, "plain.so", objects)
		if err == nil && len(more) == 0 {
			return path, nil
		}
	}
	// The objects of some vendors' compilers need that compiler's own libraries, which do no harm.
	if i := slices.IndexFunc(extra, mpiLibrary.MatchString); i >= 0 {
		return "", fmt.Errorf("%s links %s into everything, and neither gcc nor clang could link without it; load a module that has one of them", cc[0], extra[i])
	}
	return own, nil
}

// linkAs returns the library's path, and what it needs beyond the system's libraries.
func (cc compiler) linkAs(ctx context.Context, work, name string, objects []string) (path string, extra []string, err error) {
	if _, err := cc.run(ctx, work, slices.Concat(linkFlags, []string{"-o", name}, objects, []string{"-ldl", "-lpthread"})...); err != nil {
		return "", nil, err
	}
	path = filepath.Join(work, name)
	library, err := elf.Open(path)
	if err != nil {
		return "", nil, err
	}
	defer library.Close()
	needed, err := library.ImportedLibraries()
	return path, slices.DeleteFunc(needed, systemLibrary.MatchString), err
}
