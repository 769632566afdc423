package mpi

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/lexfs/lexfs/internal/jobtest"
)

// These tests put the interposer among other software: other MPIs, profilers and compiler wrappers.

func loadsAlone(t *testing.T, library string) {
	t.Helper()
	maps := exec.Command("cat", "/proc/self/maps")
	maps.Env = append(os.Environ(), "LD_PRELOAD="+library)
	r := succeed(t, jobtest.Spawn(t, maps).Wait())
	if !strings.Contains(r.Stdout, library) || strings.Contains(r.Stdout, "/libmpi") || r.Stderr != "" {
		t.Errorf("without MPI, the interposer should load alone and in silence:\n%s", r.Stdout)
	}
}

func TestOtherProgramsAreUntouched(t *testing.T) {
	t.Parallel()
	for own, other := range map[stack]stack{mpich: ompio, ompio: mpich} {
		loadsAlone(t, own.library(t))
		preloaded := func(program ...string) jobtest.Result {
			return other.run(t, []string{t.TempDir()}, append([]string{"env", "LD_PRELOAD=" + own.library(t)}, program...)...)
		}
		// The second makes no MPI-IO call, and loads its MPI as Python does.
		for _, r := range []jobtest.Result{
			preloaded(other.compile(t, "lattice_mpiio.c"), "data"),
			preloaded(compile(t, "cc", "testdata/loader.c"), other.compile(t, "stdio_shared.c", moduleFlags...), "data"),
		} {
			if strings.Count(r.Stderr, "built for another MPI") != 1 || !strings.Contains(r.Stderr, "Open MPI ") || !strings.Contains(r.Stderr, "MPICH ") {
				t.Errorf("under %s, the interposer for %s should name both MPIs once", other, own)
			}
		}
	}
}

// The wrapper does what Cray's cc does when Darshan's module is loaded.
func TestWrapperThatLinksAProfilerIntoEverything(t *testing.T) {
	t.Parallel()
	job := jobtest.Start(t, jobtest.Options{Nodes: 2})
	darshan := mpich.compile(t, "testdata/profiler.c", moduleFlags...)
	mpicc := script(t, `exec mpicc.mpich "$@" -Wl,--no-as-needed `+darshan)
	library := interposerFor(t, mpicc)
	loadsAlone(t, library)

	private := mpich.compile(t, "testdata/profiler.c", "-shared", "-fPIC", "-DPRIVATE=static")
	for name, c := range map[string]struct {
		linked, preload string
		served          bool
	}{
		"darshan":           {darshan, library, true},
		"another":           {private, library, false},
		"another-preloaded": {private, private + ":" + library, true},
	} {
		t.Run(name, func(t *testing.T) {
			program := mpich.compile(t, "lattice_mpiio.c", "-Wl,--no-as-needed", c.linked)
			r := mpich.run(t, subdirs(t, job, name), "sh", "-c", `LD_PRELOAD=$LD_PRELOAD:$0 exec "$1" data`, c.preload, program)
			if n := strings.Count(r.Stderr, "profiler: write_all"); n != 4 {
				t.Errorf("the profiler saw %d of 4 writes", n)
			}
			if served, _ := calls(r, ""); c.served && served != 8 || !c.served && strings.Count(r.Stderr, "first in LD_PRELOAD") != 1 {
				t.Errorf("%d calls served; want all, or else advice", served)
			}
		})
	}
}

func TestLargeCountCallsThatTheLibraryLacks(t *testing.T) {
	t.Parallel()
	job := jobtest.Start(t, jobtest.Options{Nodes: 2})
	if served, _ := calls(ompio.interposed().run(t, job.Mounts, ompio.compile(t, "testdata/weak.c"), t.TempDir()), "weak"); served != 4 {
		t.Errorf("%d calls served, want one on each rank", served)
	}
}

// Debian's ROMIO has no Lustre driver, so it fails these opens where one with the driver would crash.
func TestLustresDriverIsNotUsedOnTheMount(t *testing.T) {
	t.Parallel()
	job := jobtest.Start(t, jobtest.Options{Nodes: 2})
	program := mpich.compile(t, "testdata/prefix.c")
	if served, _ := calls(mpich.interposed().run(t, job.Mounts, program), ""); served != 8 {
		t.Errorf("%d calls served, want two on each rank", served)
	}
	if got := content(t, job.Backing, "forced"); string(got) != "0123" {
		t.Errorf("the file holds %q", got)
	}
	if _, err := os.Stat(filepath.Join(job.Backing, "prefixed")); err == nil {
		t.Error("MPI_File_delete left the file")
	}
}
