package main

import (
	"math"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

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
		idle: 10 * time.Millisecond, machine: machine{8, 3, 1e4, 1e3, 1e6}}
	for name, want := range map[string]string{"daemons": "Idle", "engines": "MODEL", "tenfold": "8.4.2.20", "exchange": "raw TCP"} {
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
	for _, c := range []struct {
		machine machine
		nodes   int
		seconds float64
		limit   string
	}{
		{machine{cores: 4, perGB: 1, link: 1e4, storage: 1e3, filesystem: 5e5}, 100, 1, "node's storage"},
		{machine{cores: 4, perGB: 1, link: 1e4, storage: 1e3, filesystem: 5e5}, 1000, 2, "filesystem"},
		{machine{cores: 4, perGB: 12, link: 1e4, storage: 1e3, filesystem: 5e5}, 100, 3, "processors"},
		{machine{cores: 4, perGB: 1, link: 250, storage: 1e3, filesystem: 5e5}, 100, 4, "network"},
	} {
		if seconds, limit := c.machine.moving(c.nodes, 1e9); math.Abs(seconds-c.seconds) > 1e-9 || limit != c.limit {
			t.Errorf("%+v: %g, %s", c, seconds, limit)
		}
	}
}
