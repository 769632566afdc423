package control

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

func TestCallLeavesAPlainFileAlone(t *testing.T) {
	dir := t.TempDir()
	planted := filepath.Join(dir, Name)
	if err := os.WriteFile(planted, []byte("mine"), 0o644); err != nil {
		t.Fatal(err)
	}
	_, err := Call(dir, []byte("status"))
	if left, _ := os.ReadFile(planted); !errors.Is(err, unix.ENOENT) || string(left) != "mine" {
		t.Errorf("got %v, and the file holds %q", err, left)
	}
}
