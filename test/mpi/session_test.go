package mpi

import (
	"slices"
	"strings"
	"testing"

	"github.com/lexfs/lexfs/internal/jobtest"
)

// supportedInSession is the table in docs/mpi.md. The other clients pass bytes from one node to another
// with no close, fsync or unlock between, so whether they get the right ones is a matter of timing.
func supportedInSession(c client, s stack) bool {
	has := func(words ...string) bool {
		return slices.ContainsFunc(strings.Fields(c.mode), func(word string) bool { return slices.Contains(words, word) })
	}
	switch {
	case has("atomic"):
		return s.io != "ompio"
	case s.interposer:
		return true
	case has("halves", "parity"):
		return s.plain
	default:
		return !has("resize", "chunk", "gzip", "same", "fill", "grow")
	}
}

func sessionJob(t *testing.T) *jobtest.Job {
	return jobtest.Start(t, jobtest.Options{Nodes: 2, Flags: slices.Concat(smallExtents, []string{"--consistency", "session"})})
}

func TestClientsInSession(t *testing.T) {
	for _, library := range []stack{mpich, ompio} {
		spread, plain := library, library
		spread.spread, plain.plain = true, true
		for _, s := range []stack{spread, plain, library.interposed()} {
			t.Run(s.String(), func(t *testing.T) {
				t.Parallel()
				job := sessionJob(t)
				for _, c := range clientsOf(s) {
					if supportedInSession(c, s) && c.define == "" { // a binding changes no system call
						t.Run(c.String(), func(t *testing.T) { c.pass(t, s, subdirs(t, job, c.String())) })
					}
				}
			})
		}
	}
}

func TestUnorderedOverlapsFailLoudlyInSession(t *testing.T) {
	t.Parallel()
	for c, s := range map[client]stack{
		{source: "lattice_mpiio.c", mode: "resize"}:                    mpich,
		{source: "hdf5_slab.c", pkg: "hdf5-mpich", mode: "chunk coll"}: mpich,
		{source: "pnetcdf_grow.c", pkg: "pnetcdf", mode: "fill"}:       ompio,
	} {
		t.Run(c.String(), func(t *testing.T) {
			s.plain = true
			job := sessionJob(t)
			c.try(t, s, job.Mounts) // the library may well ignore the error
			failed(t, job, "data", "--consistency posix")
		})
	}
}
