package shuffle

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/lexfs/lexfs/layout"
)

// These tests hold one message back, so that another call overtakes it.

// slowNet holds back what arrives on the connections that were dialled to one address.
type slowNet struct {
	addr atomic.Pointer[string]
	goOn chan struct{}
}

type slowConn struct {
	net.Conn
	n    *slowNet
	addr string
}

func (n *slowNet) Listen(addr string) (net.Listener, error) { return net.Listen("tcp", addr) }
func (n *slowNet) Dial(ctx context.Context, addr string) (net.Conn, error) {
	c, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
	if err != nil {
		return nil, err
	}
	return slowConn{c, n, addr}, nil
}

func (c slowConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if a := c.n.addr.Load(); a != nil && *a == c.addr {
		<-c.n.goOn
	}
	return n, err
}

func TestANodeLosesItsLeaseThoughItsActivationIsAnsweredLate(t *testing.T) {
	network := &slowNet{goOn: make(chan struct{})}
	j := start(t, setup{nodes: 2, memory: 4 << 20, extent: 8 << 10, network: network})
	j.check(os.WriteFile(filepath.Join(j.dirs[0], "f"), make([]byte, 16<<10), 0o644))
	hs := j.openAll("f")
	home := hs[0].file.id.Home(2)
	late, other := hs[1-home], hs[home]
	network.addr.Store(new(j.nodes[home].cfg.Wire.Addr()))
	done := make(chan error)
	go func() { done <- late.Write(layout.Identity, 5000, []byte("a")) }()
	j.eventually("the home has activated the first writer", func() bool { return j.journal.has("f") })
	var off int64 // in an extent of the home's, since the other node hears no answer
	if other.file.Info().Owner(0) != home {
		off = 8 << 10
	}
	j.write(other, off, []byte("new"))
	if _, quiet := late.Lease(); quiet {
		t.Error("a write has returned, and another node still reads under its lease")
	}
	close(network.goOn)
	j.check(<-done)
	j.release(hs...)
}

// overtakenOpen opens "f" on the node that is not its home, and runs meanwhile before the home hears of it.
func overtakenOpen(t *testing.T, flags int, meanwhile func(j *job, home *Node)) (*job, *Handle, error) {
	var j *job
	var home int
	var armed atomic.Bool
	j = start(t, setup{nodes: 2, memory: 4 << 20, extent: 8 << 10, background: true, trace: func(_, _ int, m string) {
		if m == "shuffle.Open" && armed.Swap(false) {
			meanwhile(j, j.nodes[home])
		}
	}})
	j.check(os.WriteFile(filepath.Join(j.dirs[0], "f"), nil, 0o644))
	home = j.nodes[0].cfg.Wire.Home("", must(j.nodes[0].Stat("f")).Ino)
	armed.Store(true)
	h, err := j.nodes[1-home].Open("f", flags, 0o644, OpenOptions{})
	return j, h, err
}

func TestAnOpenThatAnUnlinkOvertakesFindsNoFile(t *testing.T) {
	_, _, err := overtakenOpen(t, os.O_RDONLY, func(j *job, home *Node) {
		h := must(home.Open("f", os.O_RDWR, 0, OpenOptions{}))
		j.write(h, 0, noise(1, 5000))
		j.release(h)
		j.check(home.Unlink("f"))
		j.eventually("its bytes are dropped", func() bool { return home.home.Len() == 0 })
	})
	if !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the open of a file whose bytes were dropped gave %v", err)
	}
}

func TestAnOpenThatARenameOvertakesWritesToTheNameItAskedFor(t *testing.T) {
	j, h, err := overtakenOpen(t, os.O_RDWR|os.O_CREATE, func(j *job, home *Node) { j.check(home.Rename("f", "g", 0)) })
	j.check(err)
	want := noise(1, 5000)
	j.write(h, 0, want)
	j.release(h)
	j.check(j.nodes[0].Rename("f", "final", 0))
	j.expectStored("final", want)
}

func TestRenamingADirectorySyncsAFileThatHasOnlyItsSecondNameThere(t *testing.T) {
	j := start(t, setup{nodes: 2, memory: 4 << 20, extent: 8 << 10})
	j.check(os.Mkdir(filepath.Join(j.dirs[0], "d"), 0o755))
	h, want := j.open(0, "f", os.O_RDWR|os.O_CREATE), noise(1, 5000)
	defer j.release(h)
	j.check(j.nodes[0].Link("f", "d/g"))
	j.check(j.nodes[0].Unlink("f"))
	j.write(h, 0, want)
	j.check(j.nodes[0].Rename("d", "final", 0))
	j.expectStored("final/g", want)
}
