package mpi

import (
	"bytes"
	"encoding/binary"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/jobtest"
)

// calls adds up what LEXFS_MPI_DEBUG says about one file, or about all if name is empty.
func calls(r jobtest.Result, name string) (served, left int) {
	for _, m := range regexp.MustCompile(`lexfs: (\S+): rank \d+: (\d+) calls served, (\d+) left`).FindAllStringSubmatch(r.Stderr, -1) {
		if name == "" || m[1] == name {
			s, _ := strconv.Atoi(m[2])
			l, _ := strconv.Atoi(m[3])
			served, left = served+s, left+l
		}
	}
	return served, left
}

var names = jobtest.Names

func content(t *testing.T, path ...string) []byte {
	t.Helper()
	b, err := os.ReadFile(filepath.Join(path...))
	must(t, err)
	return b
}

// likeTheLibrary runs a program in a plain directory with the library alone, and then in the job with the
// interposer. The files must be the same, and so must the notes in which the ranks record what they saw.
func likeTheLibrary(t *testing.T, s stack, job *jobtest.Job, program ...string) jobtest.Result {
	t.Helper()
	plain, stored := t.TempDir(), filepath.Join(job.Backing, filepath.Base(t.Name()))
	reference := s
	// Both libraries' sieving fills holes with whatever was in their buffers.
	reference.plain = s.io != "ompio"
	reference.run(t, []string{plain}, append([]string{"env", "OMPI_MCA_fbtl_posix_write_datasieving=0"}, program...)...)
	r := s.interposed().run(t, subdirs(t, job, filepath.Base(stored)), program...)
	if got, want := names(t, stored), names(t, plain); !slices.Equal(got, want) {
		t.Fatalf("files %q, want %q", got, want)
	}
	for _, name := range names(t, plain) {
		switch got, want := content(t, stored, name), content(t, plain, name); {
		case bytes.Equal(got, want):
		case strings.HasPrefix(name, "notes."):
			t.Errorf("%s with the interposer:\n%s\nwith the library alone:\n%s", name, got, want)
		default:
			t.Errorf("%s differs from the library's (%d and %d bytes)", name, len(got), len(want))
		}
	}
	return r
}

func TestInterposer(t *testing.T) {
	for i, s := range libraries {
		t.Run(s.String(), func(t *testing.T) {
			t.Parallel()
			job := jobtest.Start(t, jobtest.Options{Nodes: 2, Flags: smallExtents})
			testInterposer(t, s, job, i)
			for _, binding := range fortranBindings {
				t.Run("fortran-"+binding, func(t *testing.T) {
					r := likeTheLibrary(t, s, job, s.compile(t, "testdata/bindings.F90", "-D"+binding))
					if served, _ := calls(r, ""); served != 4*7 {
						t.Errorf("%d calls served, want 7 on each rank", served)
					}
				})
			}
			if s == mpich {
				t.Run("hdf5-ghosts", func(t *testing.T) {
					likeTheLibrary(t, s, job, s.compile(t, "testdata/ghosts.c", packageFlags(t, "hdf5-mpich")...))
				})
			}
		})
	}
}

func testInterposer(t *testing.T, s stack, job *jobtest.Job, seed int) {
	t.Run("named-types", func(t *testing.T) {
		allServed(t, likeTheLibrary(t, s, job, s.compile(t, "testdata/datatypes.c"), "named"))
	})
	t.Run("random-types", func(t *testing.T) {
		allServed(t, s.interposed().run(t, subdirs(t, job, "random"), s.compile(t, "testdata/datatypes.c"), strconv.Itoa(seed)))
	})
	t.Run("calls", func(t *testing.T) {
		r := likeTheLibrary(t, s, job, s.compile(t, "testdata/calls.c"), t.TempDir())
		deep := 4 * 2
		if s.io == "ompio" {
			deep = 4 + 1 // each rank begins a split call alone
		}
		for scene, want := range map[string]int{"pointers": 0, "ends": 0, "statuses": 0, "empty": 0, "addresses": 0, "several": 0, "irregular": 0,
			"nonblocking": 0, "requests": 0, "split": 0, "alone": 0, "strided": 0,
			"short_reads": 4 * 4, "mixed": 2 * 60, "deep": deep, "unreachable": 4 * 2, "atomic": 4, "external32": 4} {
			if served, left := calls(r, scene); left != want || served+left == 0 {
				t.Errorf("%s: %d calls served and %d left to the library, want %d left", scene, served, left, want)
			}
		}
	})
	t.Run("many-files", func(t *testing.T) {
		cmd := s.interposed().command(t, 3, subdirs(t, job, "many"), s.compile(t, "testdata/many.c", "-pthread"))
		r := succeed(t, jobtest.Spawn(t, cmd).Wait())
		if served, left := calls(r, ""); served == 0 || left != 3 {
			t.Errorf("%d calls served and %d left to the library, want only the replaced file's left", served, left)
		}
	})
}

// One library writes and the other reads, so that the bytes pass only twice.
func TestMoreThan2GiBInOneCall(t *testing.T) {
	t.Parallel()
	job := jobtest.Start(t, jobtest.Options{Nodes: 2, Prepare: withoutRaceDetector(t)})
	for i, s := range []stack{mpich.interposed(), ompio.interposed()} {
		cmd := s.command(t, 2, job.Mounts, s.compile(t, "testdata/large.c"), []string{"write", "read"}[i])
		allServed(t, succeed(t, jobtest.Spawn(t, cmd).Wait()))
	}
	ompio.interposed().wantDoorUsed(t, job)
	f, err := os.Open(filepath.Join(job.Backing, "large"))
	must(t, err)
	defer f.Close()
	const run, runs, hole, mark = 1 << 20, 2050, 3, 250007 // as in large.c
	for i, word := int64(0), make([]byte, 8); 8*i < run*runs; i += mark {
		_, err := f.ReadAt(word, 8*i+8*i/run*hole)
		if got := int64(binary.NativeEndian.Uint64(word)); err != nil || got != i+1 {
			t.Fatalf("word %d is %d (%v)", i, got, err)
		}
	}
}

func TestLostDataReachesEveryRanksHandler(t *testing.T) {
	t.Parallel()
	for _, s := range []stack{mpich.interposed(), ompio.interposed()} {
		t.Run(s.String(), func(t *testing.T) {
			job := jobtest.Start(t, jobtest.Options{Nodes: 2})
			for node := range job.Mounts {
				must(t, unix.Prlimit(job.Pid(node), unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: 1 << 20, Max: 1 << 20}, nil))
			}
			if r := s.run(t, job.Mounts, s.compile(t, "testdata/full.c")); !strings.Contains(r.Stderr, "lexfs: cannot sync full") {
				t.Error("no message names the file")
			}
			failed(t, job, "full", "file too large")
		})
	}
}

// failed ends a job, one of whose daemons must exit with status 1 and log the file and the cause.
func failed(t *testing.T, job *jobtest.Job, name, cause string) {
	t.Helper()
	if !slices.ContainsFunc(job.End(), func(r jobtest.Result) bool {
		return r.Code == 1 && strings.Contains(r.Stderr, strconv.Quote(name)) && strings.Contains(r.Stderr, cause)
	}) {
		t.Errorf("no daemon exited with status 1 and named %q and %q", name, cause)
	}
}

func TestMPILoadedLateAndLocally(t *testing.T) {
	t.Parallel()
	job := jobtest.Start(t, jobtest.Options{Nodes: 2})
	for _, s := range []stack{mpich.interposed(), ompio.interposed()} {
		module := s.compile(t, "lattice_mpiio.c", moduleFlags...)
		allServed(t, s.run(t, job.Mounts, compile(t, "cc", "testdata/loader.c"), module, s.mpi))
	}
}

func TestRunPreloadsTheRanks(t *testing.T) {
	t.Parallel()
	jobtest.NeedFUSE(t)
	for _, s := range []stack{mpich, ompio} {
		jobtest.Need(t, "mpirun."+s.mpi)
		cmd := jobtest.Command(t, "run", t.TempDir(), "--local-nodes", "2", "--memory", "64MiB", "--mpi", "--mpicc", "mpicc."+s.mpi, "--",
			"sh", "-c", `exec "$0" -n 2 "$1" "$LEXFS_DIR/0/data" : -n 2 "$1" "$LEXFS_DIR/1/data"`, "mpirun."+s.mpi, s.compile(t, "fortran_mpiio.F90"))
		cmd.Env = s.env(t)
		allServed(t, succeed(t, jobtest.Spawn(t, cmd).Wait()))
	}
}
