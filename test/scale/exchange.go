package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/benchmark/page"
	"github.com/lexfs/lexfs/internal/benchmark/stats"
	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle"
)

// Four senders each move about 1 MiB at a time. In the exchange that is a quarter of an extent, as runs
// interleaved with the others'. The extent's last bytes are never written, so it is never flushed.
const (
	senders       = 4
	runBytes      = 4608
	runsPerExtent = extent / (senders * runBytes)
	piece         = runsPerExtent * runBytes
	extents       = 16
)

// A sender moves one piece to another node.
type sender func() error

// exchange compares shuffle's path from one node's write to another's extent buffer with plain TCP.
// Both have both ends in this process, and neither has FUSE or a backing file to wait for.
func (o options) exchange(ctx context.Context) (_ page.Page, err error) {
	var closers []func() error
	defer func() {
		for _, release := range slices.Backward(closers) {
			err = errors.Join(err, release())
		}
	}()
	later := func(release func() error) { closers = append(closers, release) }

	type path struct {
		name      string
		senders   []sender
		rate, cpu stats.Series
	}
	tcp, spread, nodes := &path{name: "raw TCP"}, &path{name: "raw TCP into as much memory"}, &path{name: "the exchange"}
	if tcp.senders, err = overTCP(1, later); err != nil {
		return page.Page{}, err
	}
	if spread.senders, err = overTCP(extents*(senders-1)/senders, later); err != nil {
		return page.Page{}, err
	}
	if nodes.senders, err = overShuffle(strings.ReplaceAll(o.dir, "{node}", "0"), later); err != nil {
		return page.Page{}, err
	}
	order := []*path{tcp, spread, nodes}
	for range o.repeat {
		for _, p := range order {
			began, used := time.Now(), processorTime()
			pieces, err := keepSending(ctx, p.senders, o.span)
			if err != nil {
				return page.Page{}, err
			}
			moved := float64(pieces * piece)
			p.rate.Add(moved / 1e6 / time.Since(began).Seconds())
			p.cpu.Add((processorTime() - used).Seconds() / (moved / 1e9))
		}
		slices.Reverse(order)
	}
	table := [][]string{{"path", "MB/s", "CPU s/GB"}}
	for _, p := range []*path{tcp, spread, nodes} {
		table = append(table, []string{p.name, p.rate.String(), p.cpu.String()})
	}
	return page.Page{
		Sections: []page.Section{{Title: "Four senders over loopback: median (least-greatest)", Table: table}},
		Verdict:  fmt.Sprintf("The exchange has %.2f of the speed of raw TCP.", nodes.rate.Median/tcp.rate.Median),
	}, nil
}

func keepSending(ctx context.Context, all []sender, span time.Duration) (sent int64, err error) {
	var group errgroup.Group
	var pieces atomic.Int64
	end := time.Now().Add(span)
	for _, send := range all {
		group.Go(func() (err error) {
			for more := true; more && err == nil; more = time.Now().Before(end) {
				err = errors.Join(send(), ctx.Err())
				pieces.Add(1)
			}
			return err
		})
	}
	err = group.Wait()
	return pieces.Load(), err
}

func processorTime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &now) // every Linux has this clock
	return time.Duration(now.Nano())
}

func noise() []byte {
	p := make([]byte, piece)
	rand.Read(p)
	return p
}

// overTCP has each receiver go round a buffer of that many pieces. One piece stays in the processor's cache, as
// extents cannot.
func overTCP(pieces int, later func(func() error)) (all []sender, err error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	for range senders {
		out, err := net.Dial("tcp", listener.Addr().String())
		if err != nil {
			return nil, err
		}
		later(out.Close)
		in, err := listener.Accept()
		if err != nil {
			return nil, err
		}
		go func() {
			defer in.Close()
			for room, at := bytes.Repeat(noise(), pieces), 0; ; at = (at + piece) % len(room) {
				if _, err := io.ReadFull(in, room[at:][:piece]); err != nil {
					return
				}
			}
		}()
		data := noise()
		all = append(all, func() error { _, err := out.Write(data); return err })
	}
	return all, nil
}

func overShuffle(parent string, later func(func() error)) (all []sender, err error) {
	path, err := os.MkdirTemp(parent, "lexfs-scale-")
	if err != nil {
		return nil, err
	}
	later(func() error { return os.RemoveAll(path) })
	dir, err := backing.OpenDir(path, backing.Options{})
	if err != nil {
		return nil, err
	}
	later(dir.Close)

	const memory = 256 << 20
	secret := []byte(rand.Text())
	ends, nodes := make([]*wire.Endpoint, senders), make([]*shuffle.Node, senders)
	for i := range senders {
		ends[i], err = wire.Listen(wire.Config{Job: "exchange", Node: i, Nodes: senders, Secret: secret,
			Listen: "127.0.0.1:0", PeerTimeout: time.Minute, Receive: shuffle.ReceiveShare(memory)})
		if err != nil {
			return nil, err
		}
		later(ends[i].Close)
		if nodes[i], err = shuffle.New(shuffle.Config{Node: i, Nodes: senders, Wire: ends[i], Backing: dir, Memory: memory, Extent: extent}); err != nil {
			return nil, err
		}
		later(nodes[i].Close)
	}
	for _, end := range ends {
		for i, peer := range ends {
			end.SetPeer(i, peer.Addr())
		}
	}
	handles := make([]*shuffle.Handle, senders)
	for i, node := range nodes { // all open it first, since a file of one node is not shuffled
		if handles[i], err = node.Open("file", unix.O_WRONLY|unix.O_CREAT, 0o644, shuffle.OpenOptions{}); err != nil {
			return nil, err
		}
		later(handles[i].Release)
	}
	for i, node := range nodes {
		send, err := toOtherOwners(node, handles[i], int64(i))
		if err != nil {
			return nil, err
		}
		all = append(all, send)
	}
	return all, nil
}

// toOtherOwners writes to each extent once, and returns a sender that goes round those that were not local.
func toOtherOwners(node *shuffle.Node, handle *shuffle.Handle, lane int64) (sender, error) {
	var remote []*layout.View
	data := noise()
	for i := range int64(extents) {
		view, err := layout.Box([]int64{senders, runsPerExtent}, []int64{lane, 0}, []int64{1, runsPerExtent}, runBytes)
		if err == nil {
			view, err = layout.Shift(view, i*extent)
		}
		before := node.Stats().Total.BytesSent
		if err == nil {
			err = handle.Write(view, 0, data)
		}
		if err != nil {
			return nil, err
		}
		if node.Stats().Total.BytesSent > before {
			remote = append(remote, view)
		}
	}
	if len(remote) == 0 {
		return nil, errors.New("no write left its node")
	}
	next := int(lane)
	return func() error {
		next++
		return handle.Write(remote[next%len(remote)], 0, data)
	}, nil
}
