package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/lexfs/lexfs/internal/jobtest"
)

func TestDemoRestartsAndLeavesNothing(t *testing.T) {
	jobtest.NeedFUSE(t)
	program, scratch := filepath.Join(t.TempDir(), "demo"), t.TempDir()
	build := exec.Command("go", "build", "-buildvcs=false", "-trimpath", "-o", program, ".")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	cmd := exec.Command(program, jobtest.Binary(t))
	cmd.Env = append(jobtest.Env(), "TMPDIR="+scratch)
	got := jobtest.Spawn(t, cmd).Wait()
	if left, _ := os.ReadDir(scratch); got.Code != 0 || len(left) > 0 || !strings.Contains(got.Stdout, "every byte was right") {
		t.Errorf("status %d, leaving %v:\n%s", got.Code, left, got.Stdout)
	}
}
