package mpi

import (
	"os/exec"
	"path/filepath"
	"slices"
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

func clientsOf(s stack) (all []client) {
	add := func(c client, modes ...string) {
		for _, c.mode = range modes {
			all = append(all, c)
		}
	}
	add(client{source: "lattice_mpiio.c"}, "coll", "indep", "iwrite", "sync", "atomic", "resize", "halves", "parity", "hinted", "parity 1")
	add(client{source: "shared_pointer.c"}, "")
	add(client{source: "stdio_shared.c"}, "")
	for _, binding := range fortranBindings {
		add(client{source: "fortran_mpiio.F90", define: binding}, "")
	}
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

func (c client) try(t *testing.T, s stack, dirs []string) jobtest.Result {
	t.Helper()
	var flags []string
	if c.define != "" {
		flags = append(flags, "-D"+c.define)
	}
	if c.pkg != "" {
		flags = append(flags, packageFlags(t, c.pkg)...)
	}
	return s.try(t, dirs, slices.Concat([]string{s.compile(t, c.source, flags...), "data"}, strings.Fields(c.mode))...)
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

func (c client) pass(t *testing.T, s stack, dirs []string) {
	t.Helper()
	r := succeed(t, c.try(t, s, dirs))
	if !strings.Contains(r.Stdout, "PASS") {
		t.Fatalf("it printed %q", r.Stdout)
	}
	leftToLibrary := c.source == "shared_pointer.c" || c.source == "stdio_shared.c" || c.mode == "atomic"
	if s.interposer && !leftToLibrary {
		allServed(t, r)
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
	for _, s := range allStacks() {
		t.Run(s.String(), func(t *testing.T) {
			t.Parallel()
			job := jobtest.Start(t, jobtest.Options{Nodes: 2, Flags: smallExtents})
			for _, c := range clientsOf(s) {
				t.Run(c.String(), func(t *testing.T) { c.pass(t, s, subdirs(t, job, c.String())) })
			}
			t.Run("lattice-mpiio", func(t *testing.T) {
				l := lattice{way: "mpiio", global: [4]int64{9, 4, 5, 8}, header: 601}
				l.run(t, s, job.Mounts, "write", "2.2.1.1", "lattice")
				l.run(t, s, job.Mounts, "read", "1.1.2.2", "lattice")
				l.verify(t, filepath.Join(job.Backing, "lattice"))
			})
		})
	}
}

// These ways use no MPI-IO, so its settings cannot matter.
func TestLatticeWithoutMPIIO(t *testing.T) {
	t.Parallel()
	for _, consistency := range []string{"posix", "session"} {
		job := jobtest.Start(t, jobtest.Options{Nodes: 2, Flags: slices.Concat(smallExtents, []string{"--consistency", consistency})})
		s := map[string]stack{"posix": mpich.interposed(), "session": ompio}[consistency]
		for way, path := range map[string]string{"strided": "strided", "twophase": "twophase", "raw": "raw", "blocks": "block.@r"} {
			t.Run(consistency+"-"+way, func(t *testing.T) {
				l := lattice{way: way, global: [4]int64{8, 4, 4, 8}, header: 601}
				l.run(t, s, job.Mounts, "write", "2.2.1.1", path)
				l.run(t, s, []string{job.Mounts[1], job.Mounts[0]}, "read", "2.2.1.1", path)
				if way == "strided" || way == "twophase" {
					l.verify(t, filepath.Join(job.Backing, path))
				}
			})
		}
	}
}
