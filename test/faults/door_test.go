package faults

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/jobtest"
)

const doorSize = 5<<20 + 123 // as in door_rank.c

// doorRank is testdata/door_rank.c, built.
type doorRank string

func (r doorRank) start(t *testing.T, scene string, rounds int, off int64, path string, env ...string) *jobtest.Process {
	cmd := exec.Command(string(r), scene, fmt.Sprint(rounds), fmt.Sprint(off), path)
	cmd.Env = append(jobtest.Env(), env...)
	return jobtest.Spawn(t, cmd)
}

func doorBytes(t *testing.T, j *jobtest.Job) (sum int64) {
	t.Helper()
	var status struct {
		Peers []struct {
			DoorBytes int64 `json:"door_bytes"`
		}
	}
	must(t, json.Unmarshal([]byte(jobtest.Lexfs(t, "status", "--json", j.Mounts[0]).Stdout), &status))
	for _, peer := range status.Peers {
		sum += peer.DoorBytes
	}
	return sum
}

func awaitStop(t *testing.T, p *jobtest.Process) {
	t.Helper()
	jobtest.Eventually(t, "the rank to stop in a transfer", func() bool {
		if p.Exited() {
			t.Fatalf("the rank ended with status %d, and never used the door", p.Wait().Code)
		}
		stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", p.Pid()))
		return strings.Contains(string(stat), ") T ")
	})
}

// The scenes run one at a time, since all of a user's daemons draw on one allowance of pipes.
func TestSideDoor(t *testing.T) {
	t.Parallel()
	r := doorRank(jobtest.Compile(t, "cc", "testdata/door_rank.c", "-pthread", "-U_FORTIFY_SOURCE", "-Wl,--wrap=vmsplice,--wrap=read"))
	t.Run("hazards", r.hazards)
	t.Run("connections drop", func(t *testing.T) { r.connectionsDrop(t, "--encrypt=false", "on") })
	t.Run("encrypted connections drop", func(t *testing.T) { r.connectionsDrop(t, "--encrypt", "on") })
	t.Run("connections drop without it", func(t *testing.T) { r.connectionsDrop(t, "--encrypt=false", "off") })
	t.Run("ranks stop", r.ranksStop)
	t.Run("a rank is killed", r.rankIsKilled)
	t.Run("the daemon dies", r.daemonDies)
	t.Run("an owner dies", r.ownerDies)
	t.Run("an ordinary user's 64 ranks", r.crowd)
}

func (r doorRank) hazards(t *testing.T) {
	j := jobtest.Start(t, options(2))
	for _, c := range []struct {
		scene, setting string
		door           bool
		size           int64
	}{
		{"signals", "", true, doorSize},
		{"threads", "", true, 8 * doorSize},
		{"forking", "", true, doorSize},
		{"reader", "", true, doorSize},
		{"rejected", "", true, doorSize},
		{"plain", "OFF", false, doorSize},
		{"no-descriptors", "", false, doorSize},
		{"namespace", "", false, doorSize},
		{"impostor", "", false, doorSize},
	} {
		t.Run(c.scene, func(t *testing.T) {
			if c.scene == "namespace" || c.scene == "impostor" {
				jobtest.NeedRoot(t)
			}
			before := doorBytes(t, j)
			wantExit(t, r.start(t, c.scene, 1, 0, j.Path(0, c.scene), "LEXFS_MPI_DOOR="+c.setting).Wait(), 0)
			wantBytes(t, filepath.Join(j.Backing, c.scene), 1, c.size)
			if moved := doorBytes(t, j) - before; (moved > 0) != c.door {
				t.Errorf("%d bytes came through the door", moved)
			}
		})
	}
}

// A pipe refers to the rank's pages, so bytes that an old connection delivered late would be the spoilt ones.
func (r doorRank) connectionsDrop(t *testing.T, flag, setting string) {
	const nodes, rounds = 3, 4
	j := jobtest.Start(t, jobtest.Options{Nodes: nodes, Flags: []string{"--extent=512K", flag}})
	var ranks []*jobtest.Process
	for node := range nodes {
		ranks = append(ranks, r.start(t, "plain", rounds, int64(node)*doorSize, j.Path(node, "f"), "LEXFS_MPI_DOOR="+setting))
	}
	random, drops := rand.New(rand.NewPCG(3, 4)), 0
	for _, rank := range ranks {
		for !rank.Exited() {
			sockets(t, j.Pid(random.IntN(nodes)), func(fd int, listening bool) {
				if !listening && random.IntN(2) == 0 && unix.Shutdown(fd, unix.SHUT_RDWR) == nil {
					drops++
				}
			})
			time.Sleep(time.Duration(random.IntN(20+drops)) * time.Millisecond)
		}
		wantExit(t, rank.Wait(), 0)
	}
	if moved := doorBytes(t, j); drops == 0 || (moved > 0) != (setting == "on") {
		t.Errorf("%d connections dropped, and %d bytes came through the door", drops, moved)
	}
	j.Stop()
	wantBytes(t, j.Backing+"/f", rounds, nodes*doorSize)
}

// A truncation needs every extent, so it would wait for one that a stopped rank had pinned.
func (r doorRank) ranksStop(t *testing.T) {
	j := jobtest.Start(t, options(2))
	var stopped []*jobtest.Process
	for _, scene := range []string{"stopped-reading", "stopped-writing"} {
		stopped = append(stopped, r.start(t, scene, 1, 0, j.Path(0, "f")))
		awaitStop(t, stopped[len(stopped)-1])
	}
	newRank(t).store(j.Path(1, "f"), 1, span)
	wantExit(t, r.start(t, "plain", 1, 0, j.Path(0, "f")).Wait(), 0)
	stopped[0].Signal(syscall.SIGCONT)
	wantExit(t, stopped[0].Wait(), 0)

	j.End() // the writer is still stopped, with the file open
	wantBytes(t, j.Backing+"/f", 1, doorSize)
	stopped[1].Signal(syscall.SIGCONT)
	wantExit(t, stopped[1].Wait(), 1)
}

func (r doorRank) rankIsKilled(t *testing.T) {
	j := jobtest.Start(t, options(2))
	rank := r.start(t, "stopped-writing", 1, 0, j.Path(0, "f"))
	awaitStop(t, rank)
	jobtest.Eventually(t, "the first piece", func() bool { return doorBytes(t, j) > 0 })
	rank.Signal(syscall.SIGKILL)
	rank.Wait()
	wantExit(t, r.start(t, "plain", 1, 0, j.Path(0, "next")).Wait(), 0)
	j.End()
	wantBytes(t, j.Backing+"/next", 1, doorSize)
	wantSuspects(t, j.Backing, map[string]string{"f": "interrupted"})
	if info, err := os.Stat(j.Backing + "/f"); err != nil || info.Size() > 2<<20 {
		t.Errorf("more than the two whole pieces were stored: %+v, %v", info, err)
	}
}

func (r doorRank) daemonDies(t *testing.T) {
	j := jobtest.Start(t, options(1))
	rank := r.start(t, "stopped-writing", 1, 0, j.Path(0, "f"))
	awaitStop(t, rank)
	killAll(j)
	rank.Signal(syscall.SIGCONT)
	wantExit(t, rank.Wait(), 1, "not connected")
}

// The door carries no errors, so this one must reach the rank through the mount.
func (r doorRank) ownerDies(t *testing.T) {
	j := jobtest.Start(t, options(2, quickDeath))
	newRank(t).open(j.Path(1, "f")) // a file of one node would have no other owner
	rank := r.start(t, "stopped-writing", 1, 0, j.Path(0, "f"))
	awaitStop(t, rank)
	j.Daemons[1].Signal(syscall.SIGKILL)
	j.Daemons[1].Wait()
	rank.Signal(syscall.SIGCONT)
	wantExit(t, rank.Wait(), 1, "door_move: Input/output error")
	wantExit(t, j.End()[0], 1)
}

// Root is exempt from the allowance. No other test runs as this user, whose pipes the rank counts.
func (r doorRank) crowd(t *testing.T) {
	jobtest.NeedRoot(t)
	jobtest.NeedFUSE(t)
	jobtest.Need(t, "unshare", "ip", "setpriv", "fusermount3")
	home, err := os.MkdirTemp("", "lexfs-door-")
	must(t, err)
	t.Cleanup(func() { os.RemoveAll(home) })
	cmd := exec.Command("unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-ec", `
ip link set lo up
mount -t tmpfs tmpfs /run
mknod -m 666 /run/fuse c 10 229
mount --bind /run/fuse /dev/fuse
cp "$0" lexfs; cp "$1" rank; mkdir out; chown -R daemon: .
setpriv --reuid=daemon --regid=daemon --clear-groups ./lexfs run out --local-nodes 4 --memory 64M -- \
	sh -c './rank crowd 1 0 "$LEXFS_DIR"/0/f "$LEXFS_DIR"/1/f "$LEXFS_DIR"/2/f "$LEXFS_DIR"/3/f'`, jobtest.PlainBinary(t), string(r))
	cmd.Dir, cmd.Env = home, append(jobtest.Env(), "HOME="+home, "TMPDIR="+home)
	result := jobtest.Spawn(t, cmd).Wait()
	wantExit(t, result, 0)
	wantBytes(t, home+"/out/f", 1, 64*(1<<20+123))
	var taken, allowed int
	_, counts, _ := strings.Cut(result.Stdout, "pipes:")
	_, err = fmt.Sscanf(counts, "%d of %d", &taken, &allowed)
	if limited := allowed < 256; err != nil || limited && taken == 0 || taken > (allowed+3)/4 {
		t.Errorf("the door took %d of the user's %d pipes (%v)", taken, allowed, err)
	}
}
