package main

import (
	"math"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/lexfs/lexfs/internal/benchmark/lattice"
	"github.com/lexfs/lexfs/internal/benchmark/ranks"
	"github.com/lexfs/lexfs/internal/jobtest"
)

func TestMain(m *testing.M) {
	if len(os.Args) == 4 && os.Args[1] == ranks.Subcommand {
		main()
		syscall.Exit(0) // without the race detector's second of sleep
	}
	m.Run()
}

func TestEveryExperimentRunsInMiniature(t *testing.T) {
	jobtest.NeedFUSE(t)
	t.Setenv("GORACE", "atexit_sleep_ms=0")
	o := options{lexfs: jobtest.Binary(t), dir: t.TempDir(), block: []int64{2, 2, 2, 2}, repeat: 1, nodes: []int{2, 3},
		idle: 10 * time.Millisecond, machine: machine{8, 1e4, 1e3, 1e6}}
	for name, want := range map[string]string{"daemons": "MODEL", "tenfold": "8.4.2.20", "exchange": "raw TCP"} {
		var text strings.Builder
		result, err := experiments[name](o, t.Context())
		if err == nil {
			err = result.WriteText(&text)
		}
		if out := text.String(); err != nil || !strings.Contains(out, want) || strings.Contains(out, "NaN") {
			t.Errorf("%s: %v\n%s", name, err, out)
		}
	}
	if left, _ := os.ReadDir(o.dir); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}

func TestModelTakesTheSlowestStage(t *testing.T) {
	m := machine{cores: 4, link: 1e4, storage: 1e3, filesystem: 5e5}
	for _, c := range []struct {
		costs costs
		nodes int
		rate  float64
		limit string
	}{
		{costs{perByte: 1e-9}, 100, 1e5, "node's storage"},
		{costs{perByte: 1e-9}, 1000, 5e5, "filesystem"},
		{costs{perByte: 4e-9, perMessage: 2e-3}, 100, 5e4, "processors"},
		{costs{perMessage: 1e-3, homeMessages: 2.5}, 100, 2e4, "home"},
	} {
		if rate, limit := m.predict(c.costs, c.nodes, 1e9, 1000); math.Abs(rate-c.rate) > 1 || limit != c.limit {
			t.Errorf("%+v: %g, %s", c, rate, limit)
		}
	}
	// Each MiB of this block is half of 2 MiB of the file, so it lies in one extent.
	if stream, runs := fragments(lattice.Shape{Global: []int64{2, 4096}, Grid: []int64{2, 1}, Element: 4096}); stream != 16 || runs != 4096 {
		t.Errorf("%g fragments and %g runs", stream, runs)
	}
}
