package mpi

import (
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/lexfs/lexfs/internal/jobtest"
)

// A client is one mode of a program in test/clients that takes a path and then checks its own results.
type client struct {
	source string
	define string // picks a Fortran binding
	pkg    string // what it needs from pkg-config
	mode   string
}

func (c client) String() string {
	name := strings.TrimSuffix(c.source, filepath.Ext(c.source))
	return strings.Join(strings.Fields(name+" "+c.define+" "+c.mode), "-")
}

var fortranBindings = []string{"MPIFH", "MODULE", "F08"}

// clientsOf has one of Fortran's bindings, since each costs a launch. A library's stacks take them in turn.
func clientsOf(s stack, turn int) (all []client) {
	add := func(c client, modes ...string) {
		for _, c.mode = range modes {
			all = append(all, c)
		}
	}
	add(client{source: "lattice_mpiio.c"}, "coll", "indep", "iwrite", "sync", "atomic", "resize", "halves", "parity", "hinted", "parity 1")
	add(client{source: "shared_pointer.c"}, "")
	add(client{source: "stdio_shared.c"}, "")
	add(client{source: "fortran_mpiio.F90", define: fortranBindings[turn%len(fortranBindings)]}, "")
	// Debian builds PnetCDF for Open MPI only.
	if s.mpi == "openmpi" {
		add(client{source: "pnetcdf_grow.c", pkg: "pnetcdf"}, "nofill", "fill", "grow")
		return all
	}
	for _, mode := range []string{"contig coll", "contig indep", "chunk coll", "chunk indep", "gzip coll"} {
		add(client{source: "hdf5_slab.c", pkg: "hdf5-mpich"}, mode, mode+" same")
	}
	return all
}

// command builds the client, and returns the command that has it write the file name.
func (c client) command(t *testing.T, s stack, name string, flags ...string) []string {
	t.Helper()
	if c.define != "" {
		flags = append(flags, "-D"+c.define)
	}
	if c.pkg != "" {
		flags = append(flags, packageFlags(t, c.pkg)...)
	}
	return slices.Concat([]string{s.compile(t, c.source, flags...), name}, strings.Fields(c.mode))
}

func packageFlags(t *testing.T, pkg string) []string {
	t.Helper()
	jobtest.Need(t, "pkg-config")
	return strings.Fields(once(t, "flags of "+pkg, func() string {
		out, err := exec.Command("pkg-config", "--cflags", "--libs", pkg).Output()
		if err != nil {
			jobtest.Skip(t, "this test needs the development files of %s", pkg)
		}
		return string(out)
	}))
}

var moduleFlags = []string{"-shared", "-fPIC"}

// batch runs programs that were built with moduleFlags in one launch, and returns what each printed. The standard
// error is that of them all.
func (s stack) batch(t *testing.T, dirs []string, programs [][]string) (results []jobtest.Result) {
	t.Helper()
	// HDF5 and PnetCDF leave callbacks with MPI, so they must stay loaded when a module goes.
	pkg := map[string]string{"mpich": "hdf5-mpich", "openmpi": "pnetcdf"}[s.mpi]
	command := []string{s.compile(t, "testdata/batch.c", append([]string{"-rdynamic", "-Wl,--no-as-needed"}, packageFlags(t, pkg)...)...)}
	for _, program := range programs {
		command = append(append(command, program...), ";")
	}
	r := s.run(t, dirs, command...)
	for _, m := range regexp.MustCompile(`(?s)(.*?)batch: status (\d+)\n`).FindAllStringSubmatch(r.Stdout, -1) {
		code, _ := strconv.Atoi(m[2])
		results = append(results, jobtest.Result{Stdout: m[1], Stderr: r.Stderr, Code: code})
	}
	if len(results) != len(programs) {
		t.Fatalf("%d of %d programs ran:\n%s", len(results), len(programs), r.Stdout)
	}
	return results
}

// passAll runs the clients, each on a file of its own name, and then any further programs for a batch.
func passAll(t *testing.T, s stack, dirs []string, clients []client, further ...[]string) {
	t.Helper()
	var batched []client
	var programs [][]string
	for _, c := range clients {
		if c.define != "" { // Fortran's bindings start MPI in a way that a batch cannot replace
			t.Run(c.String(), func(t *testing.T) { c.passed(t, s, s.try(t, dirs, c.command(t, s, c.String())...)) })
		} else {
			batched, programs = append(batched, c), append(programs, c.command(t, s, c.String(), moduleFlags...))
		}
	}
	results := s.batch(t, dirs, append(programs, further...))
	for i, c := range batched {
		t.Run(c.String(), func(t *testing.T) { c.passed(t, s, results[i]) })
	}
	for _, r := range results[len(batched):] {
		succeed(t, r)
	}
}

func (c client) passed(t *testing.T, s stack, r jobtest.Result) {
	t.Helper()
	if !strings.Contains(succeed(t, r).Stdout, "PASS") {
		t.Fatalf("it printed %q", r.Stdout)
	}
	leftToLibrary := c.source == "shared_pointer.c" || c.source == "stdio_shared.c" || c.mode == "atomic" || s.released && c.mode == "iwrite"
	if served, left := calls(r, c.String()); s.interposer && !leftToLibrary && (served == 0 || left > 0) {
		t.Errorf("the interposer served %d calls, and left %d to the library", served, left)
	}
}

// allServed makes sure that a right answer came from the interposer, and not from the library behind it.
func allServed(t *testing.T, r jobtest.Result) {
	t.Helper()
	if served, _ := calls(r, ""); served == 0 || strings.Contains(r.Stderr, "left to the MPI library:") {
		t.Errorf("the interposer served %d calls, and should have served every one", served)
	}
}

// smallExtents makes the clients' small files span several owners.
var smallExtents = []string{"--extent", "64KiB"}

func TestClients(t *testing.T) {
	for turn, s := range allStacks() {
		t.Run(s.String(), func(t *testing.T) {
			t.Parallel()
			job := jobtest.Start(t, jobtest.Options{Nodes: 2, Flags: smallExtents})
			l, module := lattice{way: "mpiio", global: [4]int64{9, 4, 5, 8}, header: 601}, s.compile(t, "lattice.c", moduleFlags...)
			passAll(t, s, job.Mounts, clientsOf(s, turn),
				l.arguments(module, "write", "2.2.1.1", "lattice"), l.arguments(module, "read", "1.1.2.2", "lattice"))
			l.verify(t, filepath.Join(job.Backing, "lattice"))
			s.wantDoorUsed(t, job)
		})
	}
}

// These ways use no MPI-IO, so its settings cannot matter.
func TestLatticeWithoutMPIIO(t *testing.T) {
	t.Parallel()
	job := jobtest.Start(t, jobtest.Options{Nodes: 2, Flags: smallExtents})
	s, l := mpich.interposed(), lattice{global: [4]int64{8, 4, 4, 8}, header: 601}
	for _, verb := range []string{"write", "read"} {
		var programs [][]string
		for way, path := range map[string]string{"strided": "strided", "twophase": "twophase", "raw": "raw", "blocks": "block.@r"} {
			l.way = way
			programs = append(programs, l.arguments(s.compile(t, "lattice.c", moduleFlags...), verb, "2.2.1.1", path))
		}
		dirs := map[string][]string{"write": job.Mounts, "read": {job.Mounts[1], job.Mounts[0]}}[verb]
		for _, r := range s.batch(t, dirs, programs) {
			succeed(t, r)
		}
	}
	l.verify(t, filepath.Join(job.Backing, "strided"))
	l.verify(t, filepath.Join(job.Backing, "twophase"))
}
