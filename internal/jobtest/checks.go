package jobtest

import (
	"errors"
	"math/rand/v2"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"
)

// Must ends the test if any of the errors is not nil.
func Must(t testing.TB, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// Noise returns n bytes that look random and depend only on the seed.
func Noise(seed byte, n int) []byte {
	p := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(p) // it cannot fail
	return p
}

// Names lists a directory in order, with its hidden names.
func Names(t testing.TB, dir string) (names []string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	Must(t, err)
	for _, e := range entries {
		names = append(names, e.Name())
	}
	return names
}

// WantNames fails the test unless dir holds exactly these names, given in order with spaces between them.
func WantNames(t testing.TB, dir, want string) {
	t.Helper()
	if got := strings.Join(Names(t, dir), " "); got != want {
		t.Errorf("%s holds %q, want %q", dir, got, want)
	}
}

// Exits runs a program from a script, and fails the script unless it exits with the given status.
func Exits(ts *testscript.TestScript, want, program string, args ...string) {
	err, status := ts.Exec(program, args...), 0
	if exited, ok := errors.AsType[*exec.ExitError](err); ok {
		status, err = exited.ExitCode(), nil
	}
	ts.Check(err)
	if strconv.Itoa(status) != want {
		ts.Fatalf("exit status %d, want %s", status, want)
	}
}
