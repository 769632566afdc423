package mpi

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/lexfs/lexfs/internal/jobtest"
	"github.com/lexfs/lexfs/internal/preload"
)

// newerLibraries returns the MPIs installed under the directories of $LEXFS_TEST_MPIS. Unlike Debian's they
// are optional in CI too, since its machine may have no micromamba.
func newerLibraries(t *testing.T) (all []stack) {
	t.Helper()
	for _, prefix := range strings.FieldsFunc(os.Getenv("LEXFS_TEST_MPIS"), func(r rune) bool { return r == ':' }) {
		if _, err := os.Stat(filepath.Join(prefix, "bin", "ompi_info")); err == nil {
			all = append(all, stack{mpi: "openmpi", prefix: prefix, io: "ompio"})
		} else {
			all = append(all, stack{mpi: "mpich", prefix: prefix})
		}
	}
	if len(all) == 0 {
		t.Skip("this test needs LEXFS_TEST_MPIS to list MPI installations; .ci/run makes them with micromamba")
	}
	return all
}

// ownNetwork starts a command in a network namespace, because Open MPI 5's launcher refuses to listen on loopback.
const ownNetwork = `exec unshare --net sh -ec 'ip link add name one type veth peer name two; ip address add 10.0.0.1/24 dev one
for link in lo one two; do ip link set dev $link up; done; exec "$@"' sh`

// newerTool has conda's compiler wrapper use the system's compiler, and link programs that find their own MPI.
func (s stack) newerTool(t testing.TB, name string) string {
	t.Helper()
	path := filepath.Join(s.prefix, "bin", name)
	var text string
	switch {
	case name == "mpicc":
		text = fmt.Sprintf(`MPICH_CC=gcc OMPI_CC=gcc exec '%s' "$@" '-Wl,-rpath,%s/lib'`, path, s.prefix)
	case s.mpi == "openmpi":
		jobtest.NeedRoot(t)
		jobtest.Need(t, "unshare", "ip")
		text = fmt.Sprintf(`%s '%s' "$@"`, ownNetwork, path)
	default:
		return path
	}
	return once(t, "wrapper of "+path, func() string { return script(t, text) })
}

// script makes a shell script that lasts until all the tests have run.
func script(t testing.TB, text string) string {
	t.Helper()
	dir, err := os.MkdirTemp(scratch, "script-")
	must(t, err)
	path := filepath.Join(dir, "script")
	// Another process writes it, since a file that a parallel test's fork has open for writing cannot be run.
	write := exec.Command("install", "/dev/stdin", path)
	write.Stdin = strings.NewReader("#!/bin/sh\n" + text + "\n")
	must(t, write.Run())
	return path
}

func TestInterposerOnNewerMPIs(t *testing.T) {
	for i, s := range newerLibraries(t) {
		t.Run(s.String(), func(t *testing.T) {
			t.Parallel()
			testInterposer(t, s, jobtest.Start(t, jobtest.Options{Nodes: 2, Flags: smallExtents}), len(libraries)+i)
			if s.mpi == "openmpi" {
				t.Run("over-ssh", func(t *testing.T) { forwardedOverSSH(t, s) })
			}
		})
	}
}

// The stand-in for ssh starts the "remote" side here, and like ssh with a bare environment.
func forwardedOverSSH(t *testing.T, s stack) {
	ssh := script(t, `while [ "${1#-}" != "$1" ]; do shift; done; shift; exec env -i PATH="$PATH" HOME=/ sh -c "$*"`)
	cmd := exec.Command(s.tool(t, "mpirun"), "--prtemca", "plm_ssh_agent", ssh, "-x", "PATH", "-H", "10.0.0.2", "-n", "1", "printenv", "LD_PRELOAD")
	cmd.Env = preload.Environ(append(s.env(t), "LD_PRELOAD="), s.library(t))
	if r := jobtest.Spawn(t, cmd).Wait(); r.Stdout != s.library(t)+"\n" {
		t.Errorf("the rank has LD_PRELOAD %q", r.Stdout)
	}
}
