// Package site_test tries lexfs as a cluster would: installed, under schedulers
// and launchers, and as an ordinary user. Whatever needs root happens in
// namespaces of its own.
package site_test

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/lexfs/lexfs/internal/jobtest"
)

func TestMain(m *testing.M) {
	if filepath.Base(os.Args[0]) == "systemctl" {
		os.Exit(systemctl(os.Args[1:]))
	}
	os.Exit(m.Run())
}

var must = jobtest.Must

// publicDir is a temporary directory that other users can enter.
func publicDir(t *testing.T) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "lexfs-site-")
	must(t, err)
	t.Cleanup(func() { must(t, os.RemoveAll(dir)) })
	must(t, os.Chmod(dir, 0o755))
	return dir
}

func command(dir string, argv ...string) *exec.Cmd {
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Dir, cmd.Env = dir, jobtest.Env()
	return cmd
}

// succeed runs cmd, which must exit 0.
func succeed(t *testing.T, cmd *exec.Cmd) jobtest.Result {
	t.Helper()
	r := jobtest.Spawn(t, cmd).Wait()
	if r.Code != 0 {
		t.Fatalf("%s exited with status %d:\n%s", cmd, r.Code, r.Stdout)
	}
	return r
}

// install puts the binary under test, the unit and its scripts under a new prefix.
func install(t *testing.T) string {
	t.Helper()
	prefix, binary := publicDir(t), jobtest.Binary(t)
	succeed(t, command(jobtest.Root(t), "packaging/install", binary, binary, "", prefix))
	return prefix
}

func mentions(t *testing.T, text string, wanted ...string) {
	t.Helper()
	for _, want := range wanted {
		if !strings.Contains(text, want) {
			t.Errorf("%q is missing from:\n%s", want, text)
		}
	}
}

func read(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	return data
}

func write(t *testing.T, path string, data []byte, mode os.FileMode) {
	t.Helper()
	must(t, os.WriteFile(path, data, mode))
	must(t, os.Chmod(path, mode))
}

// seed writes n reproducible bytes to dir/input and returns them.
func seed(t *testing.T, dir string, n int) []byte {
	t.Helper()
	data := jobtest.Noise(5, n)
	write(t, filepath.Join(dir, "input"), data, 0o644)
	return data
}

func holds(t *testing.T, path string, want []byte) {
	t.Helper()
	if got := read(t, path); !bytes.Equal(got, want) {
		t.Errorf("%s has %d bytes that differ from the %d expected", path, len(got), len(want))
	}
}
