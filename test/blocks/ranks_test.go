package blocks

import (
	"errors"
	"fmt"
	"net"
	"net/rpc"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/lexfs/lexfs/internal/jobtest"
)

// Launchers and ranks are copies of the test binary, which do as the test tells them.
func TestMain(m *testing.M) {
	if len(os.Args) == 3 && os.Args[1] == "rank" {
		conn, err := net.Dial("unix", os.Args[2])
		if err == nil && rpc.Register(&Rank{}) == nil {
			rpc.ServeConn(conn)
		}
		os.Exit(1)
	}
	os.Exit(m.Run())
}

// Rank is a process with at most one open file.
type Rank struct{ file *os.File }

// An Order is one thing for a process to do.
type Order struct {
	Op, Name    string
	Node, Flags int
	Off         int64
	Data        []byte
	Env         []string
}

// Do carries out an order, and gives the process's id.
func (r *Rank) Do(o Order, pid *int) (err error) {
	*pid = os.Getpid()
	switch o.Op {
	case "spawn":
		child := exec.Command(os.Args[0], os.Args[1:]...)
		child.Env = append(os.Environ(), o.Env...)
		if err = child.Start(); err == nil {
			go func() { _ = child.Wait() }() // only to reap it
		}
	case "open":
		r.file, err = os.OpenFile(o.Name, o.Flags, 0o644)
	case "write":
		_, err = r.file.WriteAt(o.Data, o.Off)
	case "fork":
		err = exec.Command("true").Run()
	case "close":
		err = r.file.Close()
	case "unlink":
		err = syscall.Unlink(o.Name)
	}
	return err
}

// A world is processes, and a job for them to write to. Process 0 is the job's script.
type world interface {
	spawn(parent int, launch string, ranks int) int
	do(process int, o Order) error
	kill(process int)
}

// processes is a world of real processes and real mounts.
type processes struct {
	job
	listener net.Listener
	clients  []*rpc.Client
	pids     []int
	// variables gives a rank the environment of a launch.
	variables func(launch string, ranks int) []string
}

func slurm(launch string, ranks int) []string {
	return []string{"SLURM_JOB_ID=7", "SLURM_STEP_ID=" + launch, fmt.Sprint("SLURM_NTASKS=", ranks)}
}

func (j job) processes() *processes {
	socket := filepath.Join(j.t.TempDir(), "s")
	listener, err := net.Listen("unix", socket)
	must(j.t, err)
	w := &processes{job: j, listener: listener, variables: slurm}
	script := exec.Command(os.Args[0], "rank", socket)
	script.Env = jobtest.Env()
	jobtest.Spawn(j.t, script)
	j.t.Cleanup(func() { listener.Close() })
	w.accept()
	return w
}

func (w *processes) accept() int {
	conn, err := w.listener.Accept()
	must(w.t, err)
	client, pid := rpc.NewClient(conn), 0
	w.t.Cleanup(func() { client.Close() })
	must(w.t, client.Call("Rank.Do", Order{}, &pid))
	w.clients, w.pids = append(w.clients, client), append(w.pids, pid)
	return len(w.pids) - 1
}

func (w *processes) spawn(parent int, launch string, ranks int) int {
	o := Order{Op: "spawn"}
	if launch != "" {
		o.Env = w.variables(launch, ranks)
	}
	must(w.t, w.do(parent, o))
	return w.accept()
}

func (w *processes) do(process int, o Order) error {
	o.Name = w.at(o.Node, o.Name)
	return w.clients[process].Call("Rank.Do", o, new(int))
}

func (w *processes) kill(process int) {
	pid := w.pids[process]
	must(w.t, syscall.Kill(pid, syscall.SIGKILL))
	jobtest.Eventually(w.t, "a killed process to end", func() bool {
		stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
		threads, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
		return err != nil || strings.Contains(string(stat), ") Z") && len(threads) < 2
	})
}

// launch starts a process for each rank. With a launcher, that comes last in the list.
func (w *processes) launch(name string, launcher bool) (all []int) {
	parent := 0
	if launcher {
		parent = w.spawn(0, "", 0)
	}
	for range 4 {
		all = append(all, w.spawn(parent, name, 4))
	}
	if launcher {
		all = append(all, parent)
	}
	return all
}

// dump has some ranks of a launch write their blocks, in turn.
func (w *processes) dump(launch []int, step string, dump int, ranks ...int) {
	w.t.Helper()
	for _, rank := range ranks {
		p := launch[rank]
		must(w.t, errors.Join(w.do(p, Order{Op: "open", Node: rank, Name: fmt.Sprintf("b.%s.%d", step, rank), Flags: replace}),
			w.do(p, Order{Op: "write", Data: w.block(dump, rank)}), w.do(p, Order{Op: "close"})))
	}
}

func (w *processes) killAll(launch []int) {
	for _, p := range launch {
		w.kill(p)
	}
}

const replace = os.O_CREATE | os.O_WRONLY | os.O_TRUNC
