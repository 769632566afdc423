package ranks

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/lexfs/lexfs/internal/benchmark/lattice"
	"github.com/lexfs/lexfs/internal/jobtest"
)

func TestMain(m *testing.M) {
	if len(os.Args) == 4 && os.Args[1] == Subcommand {
		if err := Serve(os.Args[2], os.Args[3]); err != nil {
			fmt.Fprintln(os.Stderr, err)
			syscall.Exit(1)
		}
		syscall.Exit(0) // without the race detector's second of sleep
	}
	m.Run()
}

func uneven(t *testing.T) Config {
	shape := lattice.Shape{Global: []int64{7, 5, 3}, Grid: []int64{2, 2, 1}, Element: 13}
	dir := filepath.Join(t.TempDir(), "a b:c=d")
	if err := os.Mkdir(dir, 0o755); err != nil {
		t.Fatal(err)
	}
	return Config{Shape: shape, Nodes: 2, Listen: "127.0.0.1:0", Dir: dir}
}

// roundTrip checks that a method writes the right file, reads it back, and notices one wrong byte.
func roundTrip(t *testing.T, c *Group, cfg Config, method Method) {
	t.Helper()
	path := filepath.Join(cfg.Dir, string(method))
	do := func(verbs ...Verb) error {
		for _, verb := range verbs {
			if _, err := c.Do(t.Context(), verb, method, func(int) string { return path }); err != nil {
				return err
			}
		}
		return nil
	}
	if err := do(Fill, Store, Check, Clear, Read, Check); err != nil {
		t.Fatal(err)
	}
	got, err := os.ReadFile(path)
	if err = errors.Join(err, lattice.Check(got, 0)); err != nil || int64(len(got)) != cfg.Shape.Bytes() {
		t.Fatalf("%s wrote %d bytes: %v", method, len(got), err)
	}
	got[len(got)-1]++
	if err := os.WriteFile(path, got, 0o644); err != nil {
		t.Fatal(err)
	}
	if err := do(Clear, Read, Check); err == nil {
		t.Errorf("%s read a wrong byte and said nothing", method)
	}
}

func TestRanksNoticeAWrongByte(t *testing.T) {
	cfg := uneven(t)
	c, err := Start(t.Context(), cfg)
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	roundTrip(t, c, cfg, Raw)
	roundTrip(t, c, cfg, Strided)
	_, err = c.Do(t.Context(), Verify, Raw, func(int) string { return filepath.Join(cfg.Dir, "raw") })
	if want := fmt.Sprint("offset ", cfg.Shape.Bytes()-1); err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("verifying the damaged file gave %v, want its %s", err, want)
	}
}

func TestMPIRanksNoticeAWrongByte(t *testing.T) {
	jobtest.Need(t, "mpicc.mpich", "mpiexec.mpich")
	cfg := uneven(t)
	mpi, err := BuildMPI(t.Context(), []string{"mpicc.mpich"}, "", cfg.Dir)
	if err != nil {
		t.Fatal(err)
	}
	for _, method := range []Method{MPIIO, TwoPhase} {
		c, err := mpi.Start(t.Context(), cfg, nil)
		if err != nil {
			t.Fatal(err)
		}
		roundTrip(t, c, cfg, method)
		c.Close()
	}
}

// Each rank opens a file of its own in place of the shared one, which shows who writes.
func TestNodesThatAreApartEachHaveOneAggregator(t *testing.T) {
	jobtest.Need(t, "mpicc.openmpi", "mpiexec.openmpi")
	t.Setenv("OMPI_ALLOW_RUN_AS_ROOT", "1")
	t.Setenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
	cfg := uneven(t)
	cfg.Shape.Element = 64 << 10
	mpi, err := BuildMPI(t.Context(), []string{"mpicc.openmpi"}, "", cfg.Dir)
	jobtest.Must(t, err)
	for method, library := range map[Method][]string{PerNode: mpi.ROMIO, MPIIO: mpi.OMPIO} {
		dir := t.TempDir()
		path := func(rank int) string { return filepath.Join(dir, strconv.Itoa(rank)) }
		for rank := range cfg.Shape.Ranks() {
			jobtest.Must(t, os.WriteFile(path(rank), nil, 0o644))
		}
		c, err := mpi.Start(t.Context(), cfg, slices.Concat(library, mpi.Apart(cfg.Nodes)))
		jobtest.Must(t, err)
		_, filled := c.Do(t.Context(), Fill, method, path)
		_, written := c.Do(t.Context(), Write, method, path)
		c.Close()
		jobtest.Must(t, filled, written)
		writers := make([]int, cfg.Nodes)
		for rank := range cfg.Shape.Ranks() {
			if info, err := os.Stat(path(rank)); err == nil && info.Size() > 0 {
				writers[cfg.Node(rank)]++
			}
		}
		if !slices.Equal(writers, []int{1, 1}) {
			t.Errorf("with %v the nodes have %v writers", library, writers)
		}
	}
}

func TestRanksThatNeverStartAreReported(t *testing.T) {
	_, err := start(t.Context(), uneven(t), nil, func(string) []string { return []string{"sh", "-c", "echo no slots left; exit 1"} })
	if err == nil || !strings.Contains(err.Error(), "0 of 4 ranks: no slots left") {
		t.Errorf("got %v", err)
	}
}
