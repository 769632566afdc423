package pagecache

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

func TestATreeLeavesTheCacheAndReturns(t *testing.T) {
	dir := t.TempDir()
	var fs unix.Statfs_t
	if err := unix.Statfs(dir, &fs); err != nil || fs.Type != unix.EXT4_SUPER_MAGIC && fs.Type != unix.XFS_SUPER_MAGIC {
		t.Skip("this test needs a temporary directory on ext4 or XFS")
	}
	file := filepath.Join(dir, "sub", "file")
	// Opening the pipe would block, and the link leads nowhere.
	err := errors.Join(os.Mkdir(filepath.Dir(file), 0o755), os.WriteFile(file, make([]byte, 1<<20), 0o644),
		unix.Mkfifo(filepath.Join(dir, "pipe"), 0o644), os.Symlink("absent", filepath.Join(dir, "link")))
	if err != nil {
		t.Fatal(err)
	}
	if err := Evict(dir); err != nil || Stays(file) {
		t.Errorf("the file is still cached, or %v", err)
	}
	if err := Warm(dir); err != nil || !Stays(file) {
		t.Errorf("the file is still not cached, or %v", err)
	}
}
