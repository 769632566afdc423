package mpi

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/lexfs/lexfs/internal/jobtest"
)

// door is the stack's LEXFS_MPI_DOOR. The clients' transfers are small, so all of them go through the side door,
// and under the plain settings none.
func (s stack) door() string {
	if s.plain {
		return "off"
	}
	return "always"
}

// received is what a job's daemons have had from the interposer.
type received struct{ doorBytes, viewBytes, views int64 }

func receivedBy(t *testing.T, job *jobtest.Job) (r received) {
	t.Helper()
	var status struct {
		Total struct {
			ViewBytes int64 `json:"view_bytes"`
		}
		Peers []struct {
			DoorBytes int64 `json:"door_bytes"`
			Views     int64
		}
	}
	must(t, json.Unmarshal([]byte(jobtest.Lexfs(t, "status", "--json", job.Mounts[0]).Stdout), &status))
	for _, peer := range status.Peers {
		r = received{r.doorBytes + peer.DoorBytes, status.Total.ViewBytes, r.views + peer.Views}
	}
	return r
}

// wantDoorUsed checks a job that has read back what it wrote. The door counts both directions, so it passes the
// bytes written only if it carried both. The rest may go through the mount, while other tests have the user's pipes.
func (s stack) wantDoorUsed(t *testing.T, job *jobtest.Job) {
	t.Helper()
	r, used := receivedBy(t, job), s.interposer && !s.released && s.door() != "off"
	if (r.viewBytes > 0) != s.interposer || used && r.doorBytes <= r.viewBytes || !used && r.doorBytes > 0 {
		t.Errorf("%d bytes were written through views, and %d written or read through the door", r.viewBytes, r.doorBytes)
	}
}

// releasedInterposer builds, for Open MPI, the source of the first release. Users keep it in their caches.
func releasedInterposer(t testing.TB) string {
	jobtest.Need(t, "tar", "mpicc.openmpi")
	dir, err := os.MkdirTemp(scratch, "released-")
	must(t, err)
	succeed(t, jobtest.Spawn(t, exec.Command("sh", "-ec", `tar -xzf testdata/interposer1.tar.gz -C "$0"; cd "$0"
echo '"libmpi.so"' >built_for.h
mpicc.openmpi -std=gnu11 -fPIC -shared -Wl,--as-needed -o interposer.so *.c -ldl -lpthread`, dir)).Wait())
	return filepath.Join(dir, "interposer.so")
}

// The large lattice does not fit in the daemons' memory, so its pieces are cut short and supplied again.
func TestWhichTransfersUseTheDoor(t *testing.T) {
	t.Parallel()
	job := jobtest.Start(t, jobtest.Options{Nodes: 2, Flags: []string{"--memory", "8MiB", "--extent", "512KiB"}})
	large, small := [4]int64{16, 8, 8, 33}, [4]int64{8, 4, 4, 8}
	for name, c := range map[string]struct {
		stack  stack
		global [4]int64
		door   bool
	}{
		"large":    {ompio.interposed(), large, true},
		"small":    {ompio.interposed(), small, false},
		"released": {released, large, false},
	} {
		t.Run(name, func(t *testing.T) {
			l := lattice{way: "mpiio", global: c.global, header: 601}
			for _, step := range [][2]string{{"write", "2.2.1.1"}, {"read", "1.1.2.2"}} {
				before := receivedBy(t, job)
				cmd := l.command(t, c.stack, job.Mounts, step[0], step[1], name)
				cmd.Env = append(cmd.Env, "LEXFS_MPI_DOOR=")
				allServed(t, succeed(t, jobtest.Spawn(t, cmd).Wait()))
				after := receivedBy(t, job)
				// Some may go through the mount, if other tests have the user's pipes.
				if moved := after.doorBytes - before.doorBytes; (moved > 0) != c.door || moved > l.bytes() {
					t.Errorf("a %s of %d bytes moved %d through the door", step[0], l.bytes(), moved)
				}
				if after.views == before.views {
					t.Errorf("the %s sent no view", step[0])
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
	if views := receivedBy(t, job).views; views != 4*(5+2) {
		t.Errorf("%d views were sent", views)
	}
}
