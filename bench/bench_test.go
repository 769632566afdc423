package bench

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/lexfs/lexfs/internal/jobtest"
)

var tiny = []string{"--global", "7x6x4x4", "--grid", "2.2.1.1", "--element", "44", "--memory", "64MiB"}

// measure runs a benchmark that must succeed and leave nothing in seenAs.
func measure(t *testing.T, dir, seenAs string, flags ...string) (r results) {
	t.Helper()
	jobtest.NeedFUSE(t)
	got := jobtest.Lexfs(t, slices.Concat([]string{"bench", dir, "--json"}, tiny, flags)...)
	if err := json.Unmarshal([]byte(got.Stdout), &r); err != nil || got.Code != 0 {
		t.Fatalf("status %d, %v", got.Code, err)
	}
	expectEmpty(t, seenAs)
	return r
}

func expectEmpty(t *testing.T, dir string) {
	t.Helper()
	if left, err := os.ReadDir(dir); err != nil || len(left) > 0 {
		t.Errorf("left behind: %v, %v", left, err)
	}
}

func TestWaysAlternateAndAllAreMeasured(t *testing.T) {
	// A link for each node stands for its own client of the filesystem.
	dir, clients, report := t.TempDir(), t.TempDir(), filepath.Join(t.TempDir(), "report.html")
	for _, node := range []string{"0", "1"} {
		if err := os.Symlink(dir, filepath.Join(clients, node)); err != nil {
			t.Fatal(err)
		}
	}
	r := measure(t, clients+"/{node}", dir, "--local-nodes", "2", "--repeat", "2", "--ways", "Blocks, raw", "--ways", "strided", "--report", report)
	s := r.Scales[0]
	if want := []string{"raw", "strided", "blocks", "blocks", "strided", "raw"}; !slices.Equal(s.Order, want) || s.Bytes != 7*6*4*4*44 {
		t.Errorf("%d bytes in the order %v, want %v", s.Bytes, s.Order, want)
	}
	for _, o := range s.Ways {
		for _, m := range []samples{o.Write, o.Held, o.ColdRead, o.WarmRead} {
			if !o.Verified || len(m.Seconds.Samples) != 2 || m.Rate.Min <= 0 || m.CPU.Min <= 0 {
				t.Errorf("%s: %+v", o.Name, m)
			}
		}
	}
	if html, err := os.ReadFile(report); err != nil || strings.Count(string(html), "<svg") != 6 {
		t.Errorf("the report should have six plots: %v", err)
	}
}

func TestMissingMPIIsSkippedUnlessAskedFor(t *testing.T) {
	dir := t.TempDir()
	flags := []string{"--local-nodes", "2", "--repeat", "1", "--measure", "write", "--mpicc", "no-such-mpicc"}
	var ran []string
	for _, o := range measure(t, dir, dir, flags...).Scales[0].Ways {
		if o.Verified {
			ran = append(ran, o.Name)
		} else if !strings.Contains(o.Skipped, "no-such-mpicc") {
			t.Errorf("%+v", o)
		}
	}
	if want := []string{"raw", "strided", "posix", "blocks", "background"}; !slices.Equal(ran, want) {
		t.Errorf("ran %v, want %v", ran, want)
	}
	if ways := measure(t, dir, dir, append(flags, "--ways", "session")...).Scales[0].Ways; len(ways) != 1 || ways[0].Name != "session" || !ways[0].Verified {
		t.Errorf("the older name for posix gave %+v", ways)
	}
	if got := jobtest.Lexfs(t, slices.Concat([]string{"bench", dir, "--ways", "romio"}, tiny, flags)...); got.Code != 3 {
		t.Errorf("status %d, want 3", got.Code)
	}
}

func TestWaysWithMPI(t *testing.T) {
	jobtest.Need(t, "mpicc.openmpi", "mpiexec.openmpi")
	t.Setenv("OMPI_ALLOW_RUN_AS_ROOT", "1")
	t.Setenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
	dir := t.TempDir()
	r := measure(t, dir, dir, "--local-nodes", "2", "--repeat", "1", "--measure", "read", "--mpicc", "mpicc.openmpi", "--ways", "romio,ompio,romio-tcp,ompio-tcp,interposer,run-by-run")
	if order := r.Scales[0].Order; len(order) != 6 {
		t.Errorf("ran only %v", order)
	}
}

// In a network of its own, all that crosses loopback is the benchmark's.
func TestOnlyTheWaysApartExchangeOverTCP(t *testing.T) {
	jobtest.NeedRoot(t)
	jobtest.Need(t, "mpicc.openmpi", "mpiexec.openmpi", "unshare", "ip")
	const exchanged = 7 * 6 * 4 * 4 * 6000 / 4 // a rank keeps about half of its block
	for way, apart := range map[string]bool{"two-phase": false, "two-phase-tcp": true} {
		cmd := exec.Command("unshare", slices.Concat([]string{"--net", "sh", "-ec", `ip link set lo up; "$@" >&2; awk '$1 == "lo:" { print $2 }' /proc/net/dev`,
			"sh", jobtest.Binary(t), "bench", t.TempDir()}, tiny,
			[]string{"--element=6000", "--local-nodes=2", "--repeat=1", "--measure=write", "--mpicc=mpicc.openmpi", "--ways", way})...)
		cmd.Env = append(jobtest.Env(), "OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1")
		got := jobtest.Spawn(t, cmd).Wait()
		if crossed, err := strconv.Atoi(strings.TrimSpace(got.Stdout)); err != nil || crossed > exchanged != apart {
			t.Errorf("%s: status %d, and %q bytes crossed loopback:\n%s", way, got.Code, got.Stdout, got.Stderr)
		}
	}
}

// A cap gives a least time, which load can only add to.
func TestBackingRateHoldsForEveryWay(t *testing.T) {
	dir, links := t.TempDir(), t.TempDir()
	t.Setenv("TMPDIR", links)
	const bytes, rate = 7 * 6 * 4 * 4 * 6000, 16e6
	r := measure(t, dir, dir, "--local-nodes", "1", "--element", "6000", "--backing-rate", "16 MB/s", "--ways", "raw,blocks", "--repeat", "1", "--measure", "read")
	for _, o := range r.Scales[0].Ways {
		if least := bytes / rate; o.Write.Seconds.Min < least || o.ColdRead.Seconds.Min < least {
			t.Errorf("%s beat the cap: %+v", o.Name, o)
		}
	}
	if !strings.Contains(r.Page().Verdict, "simulated") {
		t.Errorf("the verdict does not say that it is simulated: %s", r.Page().Verdict)
	}
	if left, _ := filepath.Glob(links + "/lexfs-links-*"); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}

// The launcher starts its tasks on this machine, but lexfs takes them for real nodes.
func TestScanThroughALauncher(t *testing.T) {
	dir, launcher := t.TempDir(), filepath.Join(t.TempDir(), "launch")
	script := `n=$1; shift; i=0
while [ $i -lt $n ]; do PMI_RANK=$i PMI_SIZE=$n "$@" & i=$((i+1)); done; wait`
	if err := os.WriteFile(launcher, []byte(script), 0o644); err != nil {
		t.Fatal(err)
	}
	r := measure(t, dir, dir, "--launcher", "sh "+launcher+" {nodes}", "--nodes", "2", "--listen", "127.0.0.1",
		"--mountpoint", t.TempDir()+"/{node}", "--scan", "--ways", "blocks", "--measure", "write", "--repeat", "1")
	if r.Simulated || len(r.Scales) != 2 || r.Scales[0].Nodes != 1 || r.Scales[0].Bytes*2 != r.Scales[1].Bytes || r.Failed() {
		t.Errorf("%+v", r)
	}
}

func TestAWayThatFailsHasNoFigures(t *testing.T) {
	dir := t.TempDir()
	cmd := exec.Command("sh", slices.Concat([]string{"-c", `ulimit -f 16; exec "$@"`, "sh", jobtest.Binary(t), "bench", dir, "--ways", "raw,strided"}, tiny)...)
	cmd.Env = jobtest.Env()
	got := jobtest.Spawn(t, cmd).Wait()
	if got.Code != 1 || strings.Count(got.Stdout, "file too large") != 2 || strings.Contains(got.Stdout, "MB/s") {
		t.Errorf("status %d:\n%s", got.Code, got.Stdout)
	}
	expectEmpty(t, dir)
}

func TestASignalLeavesNothing(t *testing.T) {
	jobtest.NeedFUSE(t)
	dir, mounts := t.TempDir(), t.TempDir()
	p := jobtest.Spawn(t, jobtest.Command(t, slices.Concat([]string{"bench", dir, "--local-nodes", "1", "--mountpoint", mounts + "/{node}",
		"--ways", "posix", "--repeat", "100000"}, tiny)...))
	jobtest.Eventually(t, "a mount", func() bool { return jobtest.Mounted(mounts + "/0") })
	p.Signal(syscall.SIGTERM)
	if got := p.Wait(); got.Code != 128+int(syscall.SIGTERM) || jobtest.Mounted(mounts+"/0") {
		t.Errorf("status %d, or still mounted", got.Code)
	}
	expectEmpty(t, dir)
}

func TestRefusals(t *testing.T) {
	dir := t.TempDir()
	for flags, want := range map[string]struct {
		code int
		text string
	}{
		"--global 8.8 --grid 2.2.2":                   {2, "dimensions"},
		"--global 2.2 --grid 4.1":                     {2, "cannot share"},
		"--grid 2.1.1.1 --local-nodes 3":              {2, "spread evenly"},
		"--grid 4294967296.4294967296.1.1":            {2, "too many ranks"},
		"--global 9999.9999.9999.99":                  {3, "smaller --global"},
		"--global 7.5 --grid 2.2 --scan":              {2, "cannot be divided"},
		"--ways fastest":                              {2, "two-phase"},
		"--backing-rate 100":                          {2, "with its unit"},
		"--repeat 0":                                  {2, "--repeat"},
		"--report " + filepath.Join(dir, "no/x.html"): {2, "report"},
	} {
		got := jobtest.Lexfs(t, append([]string{"bench", dir}, strings.Fields(flags)...)...)
		if got.Code != want.code || !strings.Contains(got.Stderr, want.text) {
			t.Errorf("%s: status %d and %q, want %v", flags, got.Code, got.Stderr, want)
		}
	}
	expectEmpty(t, dir)
}
