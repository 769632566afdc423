package faults

import (
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/jobtest"
)

// sockets lends visit a copy of each TCP socket of a daemon that this test has started.
func sockets(t *testing.T, pid int, visit func(fd int, listening bool)) {
	t.Helper()
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		jobtest.Skip(t, "this test needs pidfd_open: %v", err)
	}
	defer unix.Close(process)
	links, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	for _, link := range links {
		if target, _ := os.Readlink(link); !strings.HasPrefix(target, "socket:") {
			continue
		}
		number, _ := strconv.Atoi(filepath.Base(link))
		fd, err := unix.PidfdGetfd(process, number, 0)
		if errors.Is(err, unix.EPERM) || errors.Is(err, unix.ENOSYS) {
			jobtest.Skip(t, "this test needs pidfd_getfd: %v", err)
		} else if err != nil {
			continue // just closed
		}
		if protocol, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PROTOCOL); protocol == unix.IPPROTO_TCP {
			listening, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ACCEPTCONN)
			visit(fd, listening != 0)
		}
		unix.Close(fd)
	}
}

func TestConnectionsDrop(t *testing.T) {
	t.Parallel()
	for _, flag := range []string{"--encrypt=false", "--encrypt"} {
		t.Run(flag, func(t *testing.T) {
			t.Parallel()
			j := jobtest.Start(t, options(3, flag))
			const rounds = 20
			var want []string
			var workers []<-chan error
			for node := range 3 {
				r := newRank(t)
				log, own := r.open(j.Path(node, "log"), os.O_APPEND), r.open(j.Path(node, fmt.Sprint(node)))
				lock := r.open(j.Path(node, "lock"))
				for i := range rounds {
					want = append(want, fmt.Sprintf("%d.%d\n", node, i))
				}
				workers = append(workers, later(func() (err error) {
					for i := 0; i < rounds && err == nil; i++ {
						err = errors.Join(own.write(i, 0, 3*extent+1), lock.lock(), log.append(fmt.Sprintf("%d.%d\n", node, i)),
							lock.unlock(), own.read(i, 0, 3*extent+1))
					}
					return errors.Join(err, own.close(), log.close(), lock.close())
				}))
			}
			dropConnections(t, j, workers...)
			j.Stop()
			text, err := os.ReadFile(j.Backing + "/log")
			must(t, err)
			if got := slices.Sorted(strings.Lines(string(text))); !slices.Equal(got, slices.Sorted(slices.Values(want))) {
				t.Errorf("the log is %q", got)
			}
			for node := range 3 {
				wantBytes(t, fmt.Sprint(j.Backing, "/", node), rounds-1, 3*extent+1)
			}
		})
	}
}

// dropConnections shuts the daemons' connections at random until the workers are done, and then checks those.
func dropConnections(t *testing.T, j *jobtest.Job, workers ...<-chan error) {
	t.Helper()
	random, drops := rand.New(rand.NewPCG(1, 2)), 0
	for slices.ContainsFunc(workers, func(done <-chan error) bool { return len(done) == 0 }) {
		sockets(t, j.Pid(random.IntN(len(j.Mounts))), func(fd int, listening bool) {
			if !listening && random.IntN(2) == 0 && unix.Shutdown(fd, unix.SHUT_RDWR) == nil {
				drops++
			}
		})
		time.Sleep(time.Duration(random.IntN(60+drops)) * time.Millisecond)
	}
	for _, done := range workers {
		must(t, <-done)
	}
	if drops == 0 {
		t.Error("no connection was dropped")
	}
}

// Two nodes write the even and the odd runs of a file, and a third keeps reading the last that each wrote.
func TestConnectionsDropUnderClaims(t *testing.T) {
	t.Parallel()
	const run, runs = 700, 1200
	j := jobtest.Start(t, options(3))
	reader := newRank(t).open(j.Path(2, "f"))
	writers := []file{newRank(t).open(j.Path(0, "f")), newRank(t).open(j.Path(1, "f"))}
	var workers []<-chan error
	for node, f := range writers {
		workers = append(workers, later(func() (err error) {
			for i := int64(node); i < runs && err == nil; i += 2 {
				if err = f.write(1, i*run, run); err == nil && i/2%50 == 49 {
					err = reader.read(1, i*run, run)
				}
			}
			return errors.Join(err, f.close())
		}))
	}
	dropConnections(t, j, workers...)
	if must(t, reader.read(1, 0, runs*run), reader.close()); j.Total().WritesClaimed == 0 {
		t.Error("no write used a claim")
	}
	j.Stop()
	wantBytes(t, j.Backing+"/f", 1, runs*run)
}

func TestAJobOfOneNodeOpensNoPort(t *testing.T) {
	t.Parallel()
	jobtest.NeedFUSE(t)
	mountpoint := t.TempDir()
	t.Cleanup(func() { jobtest.ForceUnmount(mountpoint) })
	mount := jobtest.Spawn(t, jobtest.Command(t, "mount", t.TempDir(), mountpoint))
	jobtest.Eventually(t, "the mount", func() bool { return jobtest.Mounted(mountpoint) })
	r, run := runRank(t, t.TempDir(), 1)
	for _, pid := range []int{mount.Pid(), run.Pid(), daemonOf(t, run, 0)} {
		sockets(t, pid, func(int, bool) { t.Errorf("process %d has a TCP socket", pid) })
	}
	r.exit(0)
	wantExit(t, run.Wait(), 0)
	wantExit(t, jobtest.Lexfs(t, "unmount", mountpoint), 0)
	wantExit(t, mount.Wait(), 0)
}

var loggedAddr = regexp.MustCompile(`"addr":"(127\.0\.0\.1:\d+)"`)

func addrOf(t *testing.T, daemon *jobtest.Process) string {
	t.Helper()
	jobtest.Eventually(t, "the address in the log", func() bool { return loggedAddr.MatchString(daemon.Stderr()) })
	return loggedAddr.FindStringSubmatch(daemon.Stderr())[1]
}

type snapshot struct {
	PeakRSS     int64 `json:"peak_rss"`
	Goroutines  int
	Descriptors int
}

func statusOf(t *testing.T, mountpoint string) []snapshot {
	t.Helper()
	var status struct{ Peers []snapshot }
	must(t, json.Unmarshal([]byte(jobtest.Lexfs(t, "status", "--json", mountpoint).Stdout), &status))
	return status.Peers
}

func TestStrangersCostLittle(t *testing.T) {
	t.Parallel()
	j := jobtest.New(t, options(2))
	addr := addrOf(t, j.StartNode(0))
	const idle = 1500
	noise := [][]byte{
		[]byte("GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"), []byte("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"),
		{0xff, 0xff, 0xff, 0xff}, {16, 0}, pattern(1, 0, 4<<20),
	}
	for i := range idle {
		conn, err := net.Dial("tcp", addr)
		must(t, err)
		defer conn.Close()
		if i%50 == 0 {
			must(t, conn.SetDeadline(time.Now().Add(time.Second)))
			_, _ = conn.Write(noise[i/50%len(noise)]) // it should be hung up on
		}
	}
	j.StartNode(1)
	j.AwaitMounts()
	newRank(t).store(j.Path(1, "f"), 1, span)
	if s := statusOf(t, j.Mounts[1])[0]; s.Descriptors > idle*3/4 || s.Goroutines > idle*3/4 {
		t.Errorf("%d idle strangers leave node 0 with %+v", idle, s)
	}
	j.Stop()
	wantBytes(t, j.Backing+"/f", 1, span)
	if lines := strings.Count(j.Daemons[0].Stderr(), "\n"); lines > 50 {
		t.Errorf("strangers filled the log with %d lines", lines)
	}
}
