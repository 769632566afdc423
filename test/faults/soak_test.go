package faults

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/lexfs/lexfs/internal/jobtest"
)

func TestSoak(t *testing.T) {
	t.Parallel()
	const checkpoints, kept, block = 500, 2, 4096
	rules := filepath.Join(t.TempDir(), "rules.toml")
	rule := strings.NewReplacer(`"ckpt.`, `"ckpt.{step}.`, `"ckpt"`, `"ckpt.{step}.lat"`, "1024, 512", "64, 128").Replace(blockRule)
	must(t, os.WriteFile(rules, []byte(rule), 0o644))
	j := jobtest.Start(t, options(2, "--rules", rules))
	r := newRank(t)
	var warm []snapshot
	for step := range checkpoints {
		for node := range 2 {
			f := r.open(j.Path(node, fmt.Sprintf("ckpt.%d.%d", step, node)))
			must(t, f.write(step, 0, block), f.close())
		}
		if step >= kept {
			must(t, os.Remove(j.Path(step%2, fmt.Sprintf("ckpt.%d.lat", step-kept))))
		}
		if step == checkpoints/5 {
			warm = statusOf(t, j.Mounts[0])
		}
	}
	// One goroutine or descriptor for each checkpoint would be ten times the slack.
	for node, now := range statusOf(t, j.Mounts[0]) {
		if then := warm[node]; now.Goroutines > then.Goroutines+40 || now.Descriptors > then.Descriptors+40 || now.PeakRSS > then.PeakRSS*3/2+16<<20 {
			t.Errorf("node %d grew from %+v to %+v", node, then, now)
		} else {
			t.Logf("node %d went from %+v to %+v", node, then, now)
		}
	}
	j.Stop()
	wantNames(t, j.Backing, "ckpt.498.lat ckpt.498.lat.json ckpt.499.lat ckpt.499.lat.json")
}
