// Package mpi runs MPI programs that know nothing of lexfs over real mounts, with their ranks dealt round
// the daemons. This file starts the ranks.
package mpi

import (
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/lexfs/lexfs/internal/jobtest"
)

// scratch holds what the tests share: compiled programs and the interposer's cache.
var scratch string

func TestMain(m *testing.M) {
	var err error
	if scratch, err = os.MkdirTemp("", "lexfs-mpi-"); err != nil {
		panic(err)
	}
	defer os.RemoveAll(scratch)
	m.Run()
}

// A stack is what serves a program's MPI-IO.
type stack struct {
	mpi        string // the suffix of Debian's mpicc and mpirun
	prefix     string // where it is installed, if it is not Debian's
	io         string // Open MPI's component
	plain      bool   // no collective buffering and no data sieving
	spread     bool   // an aggregator on each daemon, as on real nodes; one machine gets only one by default
	interposer bool
	released   bool // the interposer is the first release's
}

var (
	mpich     = stack{mpi: "mpich"}
	ompio     = stack{mpi: "openmpi", io: "ompio"}
	ompiROMIO = stack{mpi: "openmpi", io: "romio321"}
	released  = stack{mpi: "openmpi", io: "ompio", interposer: true, released: true}
	libraries = []stack{mpich, ompio, ompiROMIO}
)

func allStacks() (all []stack) {
	for _, s := range libraries {
		plain := s
		plain.plain = true
		all = append(all, s, plain, s.interposed(), plain.interposed())
	}
	return append(all, stack{mpi: "mpich", spread: true}, released)
}

func (s stack) interposed() stack {
	s.interposer = true
	return s
}

func (s stack) String() string {
	name := s.mpi
	if s.prefix != "" {
		name = "newer-" + name
	}
	if s.io != "" {
		name += "-" + s.io
	}
	if s.plain {
		name += "-plain"
	}
	if s.spread {
		name += "-spread"
	}
	if s.released {
		name += "-released"
	}
	if s.interposer {
		name += "-interposer"
	}
	return name
}

// tool returns the command for one of the MPI's programs, such as mpicc.
func (s stack) tool(t testing.TB, name string) string {
	t.Helper()
	if s.prefix != "" {
		return s.newerTool(t, name)
	}
	jobtest.Need(t, name+"."+s.mpi)
	return name + "." + s.mpi
}

// env keeps the ranks on loopback and shared memory, and makes them nap while they wait.
func (s stack) env(t testing.TB) []string {
	env := append(jobtest.Env(), "XDG_CACHE_HOME="+scratch, "LEXFS_MPI_DEBUG=1", "LEXFS_MPI_DOOR="+s.door(),
		"UCX_TLS=self,sm", "HWLOC_COMPONENTS=-gl,-opencl,-pci",
		"OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1", "OMPI_MCA_orte_tmpdir_base="+t.TempDir())
	if s.prefix != "" {
		env = append(env, "PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe", "PRTE_MCA_prte_tmpdir_base="+t.TempDir(),
			"MPIR_CVAR_CH4_PROGRESS_THROTTLE=1", "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT=16")
	}
	mca := []string{"rmaps_base_oversubscribe=1", "hwloc_base_binding_policy=none", "mpi_yield_when_idle=1", "oob_tcp_if_include=lo",
		"pml=ob1", "btl=self,vader", "io=" + s.io, "sharedfp=lockedfile"} // what OMPIO picks across real nodes
	if s.plain {
		env = append(env, "ROMIO_HINTS="+filepath.Join(jobtest.Root(t), "test", "clients", "romio-plain.hints"))
		mca = append(mca, "fcoll=individual", "fbtl_posix_write_datasieving=0", "fbtl_posix_read_datasieving=0", "fs_ufs_lock_algorithm=1")
	}
	if s.spread {
		env = append(env, "ROMIO_HINTS="+filepath.Join(jobtest.Root(t), "test", "mpi", "testdata", "spread.hints"))
		mca = append(mca, "io_ompio_num_aggregators=4")
	}
	for _, setting := range mca {
		env = append(env, "OMPI_MCA_"+setting)
	}
	preload := []string{compile(t, "cc", "testdata/yield.c", moduleFlags...)}
	if s.interposer {
		preload = append(preload, s.library(t))
	}
	return append(env, "LD_PRELOAD="+strings.Join(preload, ":"))
}

// library builds the interposer as a user does.
func (s stack) library(t testing.TB) string {
	t.Helper()
	if s.released {
		return once(t, "released interposer", func() string { return releasedInterposer(t) })
	}
	return interposerFor(t, s.tool(t, "mpicc"))
}

func interposerFor(t testing.TB, mpicc string) string {
	t.Helper()
	return once(t, "interposer "+mpicc, func() string {
		cmd := jobtest.Command(t, "preload", "--mpicc", mpicc)
		cmd.Env = append(cmd.Env, "XDG_CACHE_HOME="+scratch)
		return strings.TrimSuffix(succeed(t, jobtest.Spawn(t, cmd).Wait()).Stdout, "\n")
	})
}

// compile builds a C or Fortran program with this stack's MPI.
func (s stack) compile(t testing.TB, source string, flags ...string) string {
	t.Helper()
	if strings.HasSuffix(source, ".F90") {
		jobtest.Need(t, "gfortran")
		return compile(t, s.tool(t, "mpif90"), source, flags...)
	}
	return compile(t, s.tool(t, "mpicc"), source, flags...)
}

// command runs ranks copies of a program. Rank r works in dirs[r % len(dirs)].
func (s stack) command(t testing.TB, ranks int, dirs []string, program ...string) *exec.Cmd {
	t.Helper()
	var args []string
	for rank := range ranks {
		args = slices.Concat(args, []string{":", "-n", "1", "-wdir", dirs[rank%len(dirs)]}, program)
	}
	cmd := exec.Command(s.tool(t, "mpirun"), args[1:]...)
	cmd.Env = s.env(t)
	return cmd
}

// try runs four ranks, which is what the clients are written for.
func (s stack) try(t testing.TB, dirs []string, program ...string) jobtest.Result {
	t.Helper()
	return jobtest.Spawn(t, s.command(t, 4, dirs, program...)).Wait()
}

func (s stack) run(t testing.TB, dirs []string, program ...string) jobtest.Result {
	t.Helper()
	return succeed(t, s.try(t, dirs, program...))
}

func succeed(t testing.TB, r jobtest.Result) jobtest.Result {
	t.Helper()
	if r.Code != 0 {
		t.Fatalf("exit status %d\n%s", r.Code, r.Stdout)
	}
	return r
}

func compile(t testing.TB, cc, source string, flags ...string) string {
	t.Helper()
	jobtest.Need(t, cc)
	key := fmt.Sprint(cc, source, flags)
	return once(t, key, func() string {
		kept := filepath.Join(scratch, fmt.Sprintf("%s-%.4x", filepath.Base(source), sha256.Sum256([]byte(key))))
		must(t, os.Rename(jobtest.Compile(t, cc, source, flags...), kept))
		return kept
	})
}

// A product is a file that is built when a test first needs it.
type product struct {
	sync.Mutex
	path string
}

var products sync.Map

func once(t testing.TB, key string, build func() string) string {
	t.Helper()
	entry, _ := products.LoadOrStore(key, new(product))
	p := entry.(*product)
	p.Lock()
	defer p.Unlock()
	if p.path == "" {
		p.path = build()
	}
	return p.path
}

// withoutRaceDetector prepares the daemons of a job that moves gigabytes, or whose memory is measured.
func withoutRaceDetector(t testing.TB) func(int, *exec.Cmd) {
	return func(_ int, cmd *exec.Cmd) { cmd.Path = jobtest.PlainBinary(t) }
}

// subdirs makes a new directory in a job, and returns its path on each node.
func subdirs(t *testing.T, job *jobtest.Job, name string) (dirs []string) {
	t.Helper()
	for node := range job.Mounts {
		dirs = append(dirs, job.Path(node, name))
	}
	must(t, os.Mkdir(dirs[0], 0o755))
	return dirs
}

var must = jobtest.Must
