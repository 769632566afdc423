package site_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/jobtest"
)

func TestUnitAndScriptsPassTheirCheckers(t *testing.T) {
	t.Parallel()
	jobtest.Need(t, "systemd-analyze", "man", "shellcheck")
	prefix := install(t)
	cmd := command(prefix, "systemd-analyze", "verify", prefix+"/lib/systemd/system/lexfs@1234.service")
	cmd.Env = append(cmd.Env, "MANPATH="+prefix+"/share/man")
	// It only warns of a setting that it does not know, and also of this machine's own units.
	if r := succeed(t, cmd); strings.Contains(r.Stdout+r.Stderr, "lexfs") {
		t.Errorf("systemd-analyze says: %s%s", r.Stdout, r.Stderr)
	}
	succeed(t, command(jobtest.Root(t), "shellcheck", "--severity=warning",
		"systemd/slurm-prolog", "systemd/slurm-epilog", "systemd/job-daemon", "packaging/install"))
}

func TestDaemonNotifiesSystemd(t *testing.T) {
	t.Parallel()
	path := filepath.Join(publicDir(t), "notify")
	socket, err := net.ListenPacket("unixgram", path)
	must(t, err)
	defer socket.Close()
	await := func(want string) {
		t.Helper()
		must(t, socket.SetReadDeadline(time.Now().Add(2*time.Minute)))
		for message := make([]byte, 512); ; {
			n, _, err := socket.ReadFrom(message)
			if err != nil {
				t.Fatalf("waiting for %s: %v", want, err)
			}
			if strings.HasPrefix(string(message[:n]), want) {
				return
			}
		}
	}
	j := jobtest.New(t, jobtest.Options{Nodes: 2, Prepare: func(node int, cmd *exec.Cmd) {
		if node == 0 {
			cmd.Env = append(cmd.Env, "NOTIFY_SOCKET="+path, "WATCHDOG_USEC=1500000")
		}
	}})
	j.StartNode(0)
	j.StartNode(1)
	await("READY=1")
	if !jobtest.Mounted(j.Mounts[0]) {
		t.Error("the daemon was ready before it had mounted")
	}
	j.AwaitMounts()
	await("WATCHDOG=1")

	// Its peer is still at work, so node 0 must stay and keep asking for time.
	j.Daemons[0].Signal(syscall.SIGTERM)
	await("STOPPING=1")
	await("EXTEND_TIMEOUT_USEC=")
	await("WATCHDOG=1")
	must(t, socket.Close())
	j.Stop()
}

func TestStatusAndMetrics(t *testing.T) {
	t.Parallel()
	port := fmt.Sprint(jobtest.FreePort(t))
	j := jobtest.Start(t, jobtest.Options{Nodes: 2, Prepare: func(node int, cmd *exec.Cmd) {
		if node == 1 {
			cmd.Args = append(cmd.Args, "--metrics", port, "--pprof")
		}
	}})
	watcher := jobtest.Spawn(t, jobtest.Command(t, "status", j.Mounts[0], "--watch", "--json", "--interval", "100ms"))
	succeed(t, command("", "dd", "if=/dev/zero", "of="+j.Path(1, "field"), "bs=4608", "count=1024", "conv=fsync"))

	mentions(t, succeed(t, jobtest.Command(t, "status", j.Mounts[0])).Stdout,
		"2 of 2 nodes up", "field: wrote 4.5 MiB: 1,024 writes of 4.5 KiB in", "waiting for memory")
	var status struct {
		Total struct {
			In  int `json:"bytes_in"`
			Out int `json:"bytes_out"`
		}
	}
	must(t, json.Unmarshal([]byte(succeed(t, jobtest.Command(t, "status", "--json", j.Mounts[1])).Stdout), &status))
	if status.Total.In != 4608*1024 || status.Total.Out != status.Total.In {
		t.Errorf("the totals are %+v", status.Total)
	}
	for path, want := range map[string]string{
		"/metrics":                       `lexfs_writes_in_total{lexfs_job="test",node="1"} 1024`,
		"/debug/pprof/goroutine?debug=1": "goroutine profile",
	} {
		response, err := http.Get("http://127.0.0.1:" + port + path)
		must(t, err)
		page, err := io.ReadAll(response.Body)
		must(t, err)
		must(t, response.Body.Close())
		mentions(t, string(page), want)
	}

	jobtest.Eventually(t, "--watch to see the writes", func() bool {
		out := watcher.Stdout()
		return strings.Contains(out, `"writes_in":1024`) && strings.Count(out, "\n") > 1
	})
	j.Stop()
	r := watcher.Wait()
	for line := range strings.Lines(r.Stdout) {
		must(t, json.Unmarshal([]byte(line), &status))
	}
	if r.Code != exit.OK {
		t.Errorf("--watch ended with status %d when the job did", r.Code)
	}
	if r := jobtest.Lexfs(t, "status", j.Mounts[0]); r.Code == exit.OK {
		t.Error("status succeeded on a plain directory")
	}
}

func TestStatusShowsADeadNode(t *testing.T) {
	t.Parallel()
	j := jobtest.Start(t, jobtest.Options{Nodes: 2, Flags: []string{"--peer-timeout", "3s"}})
	j.Daemons[1].Signal(syscall.SIGKILL)
	j.Daemons[1].Wait()
	jobtest.ForceUnmount(j.Mounts[1])
	r := jobtest.Lexfs(t, "status", j.Mounts[0])
	mentions(t, r.Stdout, "1 of 2 nodes up", "node 1 does not answer")
	if r.Code != exit.Data {
		t.Errorf("status %d", r.Code)
	}
	j.End()
}

func TestRunAdvisesOnSmallWrites(t *testing.T) {
	t.Parallel()
	jobtest.NeedFUSE(t)
	dir := t.TempDir()
	must(t, os.Mkdir(filepath.Join(dir, "out"), 0o755))
	r := succeed(t, command(dir, jobtest.Binary(t), "run", "out", "--", "dd", "if=/dev/zero", "of=out/field", "bs=4608", "count=512"))
	mentions(t, r.Stderr, "field: wrote 2.2 MiB: 512 writes of 4.5 KiB in, 1 write of 2.2 MiB out",
		"FUSE about", "exchange", "waiting for memory", "backing", "advice for field", "--mpi")
}
