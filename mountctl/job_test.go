package mountctl_test

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/lexfs/lexfs/internal/jobtest"
	"github.com/lexfs/lexfs/mountctl"
)

func TestAProgramMountsWithTheInstalledCommand(t *testing.T) {
	jobtest.NeedFUSE(t)
	bin, backing := t.TempDir(), t.TempDir()
	jobtest.Must(t, os.Symlink(jobtest.Binary(t), filepath.Join(bin, "lexfs")))
	plan := mountctl.Plan{Backing: backing, LocalNodes: 2, Flags: []string{"--memory=32MiB", "--log-level=warn"}}
	path := os.Getenv("PATH")

	t.Setenv("PATH", t.TempDir())
	if _, err := mountctl.Start(t.Context(), plan); !errors.Is(err, exec.ErrNotFound) {
		t.Fatalf("with no lexfs on the PATH: %v", err)
	}

	t.Setenv("PATH", bin+":"+path)
	job, err := mountctl.Start(t.Context(), plan)
	jobtest.Must(t, err)
	failed := job.Command([]string{"sh", "-c", "echo one >$LEXFS_DIR/0/log; echo two >>$LEXFS_DIR/1/log"}).Run()
	synced := job.Sync()
	_, lost := job.Stop()
	_, again := job.Stop() // as a deferred call would
	text, err := os.ReadFile(filepath.Join(backing, "log"))
	jobtest.Must(t, failed, synced, lost, again, err)
	if string(text) != "one\ntwo\n" || slices.ContainsFunc(job.Mounts, jobtest.Mounted) {
		t.Errorf("the file holds %q, or one of %v is still mounted", text, job.Mounts)
	}
	jobtest.WantNames(t, backing, "log")
}
