// Package preload builds the MPI-IO interposer, whose C source is embedded here.
//
// The interposer hands the daemon a file's view and then large packed buffers, so that MPI_File_write_all
// takes the same path as a block file. MPI libraries differ in their handles and constants, so it is
// compiled with the user's own mpicc, once for each MPI. Start reading it at c/interposer.h.
package preload

import (
	"bytes"
	"context"
	"crypto/sha256"
	"debug/elf"
	"embed"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/lexfs/lexfs/internal/exit"
)

//go:embed c
var sources embed.FS

var (
	compileFlags = []string{"-std=gnu11", "-O2", "-fPIC"}
	linkFlags    = []string{"-shared", "-Wl,--as-needed"}
)

// probeSource makes the compiler tell which MPI it stands for.
const probeSource = `#include <mpi.h>
int probe(MPI_File f, MPI_Datatype t) { return PMPI_File_sync(f) + PMPI_Type_get_contents(t, 0, 0, 0, 0, 0, 0); }
#if defined(OMPI_MAJOR_VERSION) && OMPI_MAJOR_VERSION >= 5
int probe_found_open_mpi_5;
#endif
`

// openMPI5 ends the key of a library for Open MPI 5 or later, whose launcher needs other settings than 4's.
const openMPI5 = "-openmpi5"

// Build returns the path of the interposer for the MPI that mpicc compiles for, building it unless it is
// cached. An empty mpicc means $MPICC, then mpicc, then Cray's cc. Any number of processes may call it at once.
func Build(ctx context.Context, mpicc string) (string, error) {
	path, err := build(ctx, mpicc)
	if err != nil {
		return "", exit.Errorf(exit.Unable, "cannot build the MPI-IO interposer: %w", err)
	}
	return path, nil
}

func build(ctx context.Context, mpicc string) (string, error) {
	command, err := Compiler(mpicc)
	if err != nil {
		return "", err
	}
	cc := compiler(command)
	cache, err := cacheDir()
	if err != nil {
		return "", err
	}
	work, err := os.MkdirTemp(cache, "build-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(work)
	if err := os.WriteFile(filepath.Join(work, "probe.c"), []byte(probeSource), 0o600); err != nil {
		return "", err
	}
	key, err := cc.key(ctx, work)
	if err != nil {
		return "", err
	}
	path := filepath.Join(cache, "liblexfs-mpiio-"+key+".so")
	if intact(path) {
		return path, nil
	}
	built, err := cc.compile(ctx, work)
	if err != nil {
		return "", err
	}
	return path, install(built, path)
}

// A compiler is an MPI compiler wrapper's absolute path and any arguments that the user gave with it.
type compiler []string

// Compiler returns the command that Build compiles with.
func Compiler(mpicc string) ([]string, error) {
	if mpicc = strings.TrimSpace(mpicc); mpicc == "" {
		mpicc = strings.TrimSpace(os.Getenv("MPICC"))
	}
	candidates := []compiler{{"mpicc"}, {"cc"}}
	if mpicc != "" {
		candidates = []compiler{{mpicc}, strings.Fields(mpicc)}
	}
	for _, cc := range candidates {
		// Links stay unresolved: Open MPI's wrappers are one program that goes by its name.
		if path, err := exec.LookPath(cc[0]); err == nil {
			cc[0], err = filepath.Abs(path)
			return cc, err
		}
	}
	return nil, fmt.Errorf("no program %q; load your MPI's module or name its C compiler with --mpicc", candidates[0][0])
}

func (cc compiler) run(ctx context.Context, dir string, args ...string) ([]byte, error) {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, cc[0], slices.Concat(cc[1:], args)...)
	cmd.Dir, cmd.Stderr, cmd.WaitDelay = dir, &stderr, time.Second
	out, err := cmd.Output()
	if err != nil {
		return nil, exit.Errorf(exit.Unable, "%s: %w; load your MPI's module or name its C compiler with --mpicc\n%s",
			cc[0], err, bytes.TrimSpace(stderr.Bytes()))
	}
	return out, nil
}

// key names a build. It covers the preprocessed mpi.h, since one wrapper can stand for different MPIs as
// modules and packages change.
func (cc compiler) key(ctx context.Context, work string) (string, error) {
	header, err := cc.run(ctx, work, "-E", "probe.c")
	if err != nil {
		return "", err
	}
	hash := sha256.New()
	// With -g the preprocessor records its working directory.
	for line := range bytes.Lines(header) {
		if !bytes.Contains(line, []byte(filepath.Base(work))) {
			hash.Write(line)
		}
	}
	fmt.Fprintf(hash, "%q %q %q %s", cc, compileFlags, linkFlags, runtime.GOARCH)
	err = fs.WalkDir(sources, "c", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		text, err := sources.ReadFile(name)
		fmt.Fprintf(hash, "%s %d %s", name, len(text), text)
		return err
	})
	key := fmt.Sprintf("%x", hash.Sum(nil)[:10])
	if bytes.Contains(header, []byte("probe_found_open_mpi_5")) {
		key += openMPI5
	}
	return key, err
}

// libraries returns the shared libraries that a program gets MPI-IO from. The interposer acts only in
// processes that have loaded one of them.
func (cc compiler) libraries(ctx context.Context, work string) ([]string, error) {
	if _, err := cc.run(ctx, work, slices.Concat(compileFlags, linkFlags, []string{"-o", "probe.so", "probe.c"})...); err != nil {
		return nil, err
	}
	probe, err := elf.Open(filepath.Join(work, "probe.so"))
	if err != nil {
		return nil, fmt.Errorf("%s made no shared library: %w", cc[0], err)
	}
	defer probe.Close()
	symbols, err := probe.ImportedSymbols()
	if err != nil {
		return nil, err
	}
	names, err := probe.ImportedLibraries()
	if err != nil {
		return nil, err
	}
	if len(names) == 0 || !slices.ContainsFunc(symbols, func(s elf.ImportedSymbol) bool { return s.Name == "PMPI_File_sync" }) {
		return nil, fmt.Errorf("%s does not link MPI as a shared library, so nothing can be preloaded; run without --mpi", cc[0])
	}
	return names, nil
}

func (cc compiler) compile(ctx context.Context, work string) (string, error) {
	libraries, err := cc.libraries(ctx, work)
	if err != nil {
		return "", err
	}
	if err := os.CopyFS(work, sources); err != nil {
		return "", err
	}
	// A header, because wrappers that are shell scripts mangle quotes in -D.
	var header bytes.Buffer
	for _, name := range slices.Concat(cc[:1], libraries) {
		fmt.Fprintf(&header, "%q,\n", name)
	}
	if err := os.WriteFile(filepath.Join(work, "c", "built_with.h"), header.Bytes(), 0o600); err != nil {
		return "", err
	}
	files, err := fs.Glob(sources, "c/*.c")
	if err != nil {
		return "", err
	}
	if _, err := cc.run(ctx, work, slices.Concat(compileFlags, []string{"-c"}, files)...); err != nil {
		return "", err
	}
	for i, file := range files {
		files[i] = strings.TrimSuffix(filepath.Base(file), ".c") + ".o"
	}
	return cc.link(ctx, work, files)
}
