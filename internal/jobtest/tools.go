// Package jobtest runs the real lexfs binary, and jobs of real daemons, for end-to-end tests.
// Everything it starts listens on loopback only and is gone when the test ends.
package jobtest

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// Skip skips a test that this machine cannot run. In CI, where all of them must run, it fails instead.
func Skip(t testing.TB, format string, args ...any) {
	t.Helper()
	if os.Getenv("CI") == "true" {
		t.Fatalf(format, args...)
	}
	t.Skipf(format, args...)
}

// Need calls Skip unless all the programs are installed.
func Need(t testing.TB, programs ...string) {
	t.Helper()
	for _, program := range programs {
		if _, err := exec.LookPath(program); err != nil {
			Skip(t, "this test needs %s", program)
		}
	}
}

// NeedRoot calls Skip for an ordinary user.
func NeedRoot(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		Skip(t, "this test needs root")
	}
}

// NeedFUSE calls Skip unless this user can open /dev/fuse.
func NeedFUSE(t testing.TB) {
	t.Helper()
	if err := unix.Access("/dev/fuse", unix.R_OK|unix.W_OK); err != nil {
		Skip(t, "this test needs /dev/fuse: %v", err)
	}
}

// Root returns the directory that holds go.mod.
func Root(t testing.TB) string {
	t.Helper()
	if rootErr != nil {
		t.Fatal(rootErr)
	}
	return root
}

// The root is found before any test can change directory.
var root, rootErr = findRoot()

func findRoot() (string, error) {
	dir, err := os.Getwd()
	for ; err == nil && dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return dir, nil
		}
	}
	return "", errors.Join(errors.New("no go.mod above the working directory"), err)
}

// Binary returns $LEXFS_TEST_BINARY, or else builds lexfs, with the race detector if the test has it.
func Binary(t testing.TB) string {
	t.Helper()
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		return binary(t, raceBuild)
	}
	return PlainBinary(t)
}

// PlainBinary is Binary without the race detector, which multiplies a daemon's memory.
func PlainBinary(t testing.TB) string {
	t.Helper()
	return binary(t, plainBuild)
}

var (
	plainBuild = sync.OnceValues(func() (string, error) { return build(false) })
	raceBuild  = sync.OnceValues(func() (string, error) { return build(true) })
)

func binary(t testing.TB, build func() (string, error)) string {
	t.Helper()
	if path := os.Getenv("LEXFS_TEST_BINARY"); path != "" {
		return path
	}
	Root(t)
	path, err := build()
	if err != nil {
		t.Fatal(err)
	}
	return path
}

func build(race bool) (string, error) {
	// Looking at the sources makes them inputs of the test, so that "go test" reuses no stale result.
	for _, dir := range []string{"bench", "cmd", "fusefs", "internal", "layout", "mountctl", "shuffle"} {
		err := filepath.WalkDir(filepath.Join(root, dir), func(path string, _ fs.DirEntry, _ error) error {
			_, err := os.Lstat(path)
			return err
		})
		if err != nil {
			return "", err
		}
	}
	dir := filepath.Join(root, "bin", "test")
	if race {
		dir += "-race"
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}
	// Packages are tested in parallel and share one build.
	lock, err := os.Open(dir)
	if err != nil {
		return "", err
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return "", err
	}
	path := filepath.Join(dir, "lexfs")
	cmd := exec.Command("go", "build", "-buildvcs=false", "-race="+strconv.FormatBool(race), "-trimpath="+strconv.FormatBool(!race), "-o", path, "./cmd/lexfs")
	if cmd.Dir = root; !race { // as make builds it, so that the two share what is compiled
		cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	}
	if out, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("building lexfs: %w\n%s", err, out)
	}
	return path, nil
}

// Compile builds one source file and returns the program. A relative source that is not in the working
// directory is looked for in test/clients.
func Compile(t testing.TB, cc, source string, flags ...string) string {
	t.Helper()
	Need(t, cc)
	if _, err := os.Stat(source); err != nil && !filepath.IsAbs(source) {
		source = filepath.Join(Root(t), "test", "clients", source)
	}
	source, err := filepath.Abs(source)
	if err != nil {
		t.Fatal(err)
	}
	dir := t.TempDir()
	program := filepath.Join(dir, strings.TrimSuffix(filepath.Base(source), filepath.Ext(source)))
	cmd := exec.Command(cc, append([]string{"-O1", "-o", program, source}, flags...)...)
	cmd.Dir = dir // compilers leave objects and modules where they run
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, out)
	}
	return program
}

// Gluster starts a network filesystem on loopback and returns the mount of each independent client.
func Gluster(t testing.TB, clients int) []string {
	t.Helper()
	Need(t, "glusterfsd", "glusterfs")
	NeedRoot(t)
	dir := filepath.Join(t.TempDir(), "gluster")
	script := func(args ...string) {
		ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
		defer cancel()
		cmd := exec.CommandContext(ctx, "bash", append([]string{filepath.Join(Root(t), "test", "testbed", "gluster.sh")}, args...)...)
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%s: %v\n%s", cmd, err, out)
		}
	}
	t.Cleanup(func() { script("down", dir) })
	script("up", dir, strconv.Itoa(clients), strconv.Itoa(FreePort(t)))
	mounts := make([]string, clients)
	for i := range mounts {
		mounts[i] = filepath.Join(dir, strconv.Itoa(i))
	}
	return mounts
}

// FreePort returns a loopback port that was unused a moment ago.
func FreePort(t testing.TB) int {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	return int(l.Addr().(*net.TCPAddr).AddrPort().Port())
}
