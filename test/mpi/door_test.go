package mpi

import (
	"encoding/json"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/lexfs/lexfs/internal/jobtest"
)

// door is the stack's LEXFS_MPI_DOOR. The clients' transfers are small, so most stacks send all of them through
// the side door, and the plain ones none.
func (s stack) door() string {
	switch {
	case s.plain:
		return "off"
	case s.io == "romio321":
		return ""
	}
	return "always"
}

// counters adds up what the interposer has sent to a job's daemons.
func counters(t *testing.T, job *jobtest.Job) (doorBytes, views int64) {
	t.Helper()
	var status struct {
		Peers []struct {
			DoorBytes int64 `json:"door_bytes"`
			Views     int64
		}
	}
	must(t, json.Unmarshal([]byte(jobtest.Lexfs(t, "status", "--json", job.Mounts[0]).Stdout), &status))
	for _, peer := range status.Peers {
		doorBytes, views = doorBytes+peer.DoorBytes, views+peer.Views
	}
	return doorBytes, views
}

// releasedInterposer builds, for Open MPI, the source of the first release. Users keep it in their caches.
func releasedInterposer(t *testing.T) string {
	jobtest.Need(t, "tar", "mpicc.openmpi")
	dir := t.TempDir()
	succeed(t, jobtest.Spawn(t, exec.Command("sh", "-ec", `tar -xzf testdata/interposer1.tar.gz -C "$0"; cd "$0"
echo '"libmpi.so"' >built_for.h
mpicc.openmpi -std=gnu11 -fPIC -shared -Wl,--as-needed -o interposer.so *.c -ldl -lpthread`, dir)).Wait())
	return filepath.Join(dir, "interposer.so")
}

func TestWhichTransfersUseTheDoor(t *testing.T) {
	t.Parallel()
	job := jobtest.Start(t, jobtest.Options{Nodes: 2})
	large, small := [4]int64{16, 8, 8, 17}, [4]int64{8, 4, 4, 8}
	for name, c := range map[string]struct {
		env    string
		global [4]int64
		door   bool
	}{
		"large":    {"LEXFS_MPI_DOOR=", large, true},
		"small":    {"LEXFS_MPI_DOOR=", small, false},
		"always":   {"LEXFS_MPI_DOOR=always", small, true},
		"off":      {"LEXFS_MPI_DOOR=0", large, false},
		"released": {"LD_PRELOAD=" + releasedInterposer(t), large, false},
	} {
		t.Run(name, func(t *testing.T) {
			l := lattice{way: "mpiio", global: c.global, header: 601}
			for _, step := range [][2]string{{"write", "2.2.1.1"}, {"read", "1.1.2.2"}} {
				before, _ := counters(t, job)
				cmd := l.command(t, ompio.interposed(), job.Mounts, step[0], step[1], name)
				cmd.Env = append(cmd.Env, c.env)
				allServed(t, succeed(t, jobtest.Spawn(t, cmd).Wait()))
				after, _ := counters(t, job)
				// Some may go through the mount, if other tests have the user's pipes.
				if moved := after - before; (moved > 0) != c.door || moved > l.bytes() {
					t.Errorf("a %s of %d bytes moved %d through the door", step[0], l.bytes(), moved)
				}
			}
			l.verify(t, filepath.Join(job.Backing, name))
		})
	}
}

func TestAViewThatOnlyMovesOnIsNotSentAgain(t *testing.T) {
	t.Parallel()
	job := jobtest.Start(t, jobtest.Options{Nodes: 2})
	allServed(t, likeTheLibrary(t, ompio, job, ompio.compile(t, "testdata/shifts.c")))
	// Of each rank's 14 strided views, the first, the first that is out of step, the first at 0 and then the last two
	// of those again. Of its contiguous ones, the first and the first at 0.
	if _, views := counters(t, job); views != 4*(5+2) {
		t.Errorf("%d views were sent", views)
	}
}
