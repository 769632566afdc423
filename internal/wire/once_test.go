package wire

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/lexfs/lexfs/internal/wire/internal/frame"
	"github.com/lexfs/lexfs/internal/wire/wiretest"
)

// Each writer numbers its calls, so a repeat or a late call shows.
func writeInOrder(t *testing.T, j job, largest int) {
	t.Helper()
	const writers, calls = 6, 60
	var applied [writers]atomic.Uint64
	methodEcho.Serve(j[1], func(_ int, b []byte) ([]byte, error) {
		if b[1]%7 == 0 {
			time.Sleep(2 * time.Millisecond)
		}
		b[1] = byte(applied[b[0]].Add(1))
		return b, nil
	})
	var wg sync.WaitGroup
	for writer := range byte(writers) {
		wg.Go(func() {
			r := rand.New(rand.NewPCG(uint64(writer), 0))
			for n := byte(1); n <= calls; n++ {
				req := append([]byte{writer, n}, noise(int(n), r.IntN(largest)>>r.IntN(8))...)
				if rep, err := methodEcho.Call(j[0], 1, req); err != nil || !bytes.Equal(rep, req) {
					t.Errorf("writer %d: call %d was applied as %.2x: %v", writer, n, rep, err)
					return
				}
			}
		})
	}
	if wg.Wait(); j[0].Stats().Reconnects < 5 {
		t.Errorf("too few drops to prove anything: %+v", j[0].Stats())
	}
}

func TestCallsRunOnceOverABadNetwork(t *testing.T) {
	for _, encrypt := range []bool{false, true} {
		writeInOrder(t, startJob(t, 2, func(c *Config) { c.Encrypt, c.Network = encrypt, wiretest.NewFlaky(1, 60_000) }), 2000)
		j := startJob(t, 2, func(c *Config) { c.Encrypt = encrypt })
		j.through(t, 0, 1).budget.Store(500_000)
		writeInOrder(t, j, 150_000)
	}
}

func TestBlockedCallOutlivesItsConnections(t *testing.T) {
	j := startJob(t, 2, nil)
	network := j.through(t, 0, 1)
	var runs atomic.Int32
	release, result := make(chan struct{}), make(chan error)
	methodTest.Serve(j[1], func(int, int) (int, error) { runs.Add(1); <-release; return 0, errors.New("answer") })
	go func() {
		_, err := methodTest.Call(j[0], 1, 0)
		result <- err
	}()
	for n := range int64(3) {
		eventually(t, "the request arrives", func() bool { return j[1].Stats().MessagesReceived > n })
		network.cut()
	}
	close(release)
	if err := <-result; err == nil || err.Error() != "answer" || runs.Load() != 1 {
		t.Fatalf("ran %d times: %v", runs.Load(), err)
	}
}

func TestLateCallsAreIgnored(t *testing.T) {
	p := listen(t, config(0, 2)).peer(1)
	old, fresh := &connection{peer: p, number: 1, close: func() {}}, &connection{peer: p, number: 2}
	if !p.replaceInbound(fresh) || p.replaceInbound(old) {
		t.Fatal("the older connection won")
	}
	first, isNew := fresh.findCall(&callRequest{ID: 1})
	if again, isNewAgain := fresh.findCall(&callRequest{ID: 1}); !isNew || isNewAgain || again != first {
		t.Error("a call that was sent again was not known")
	}
	fresh.findCall(&callRequest{ID: 2, Forget: []uint64{1}})
	if late, _ := old.findCall(&callRequest{ID: 1}); late != nil || len(p.calls) != 1 {
		t.Error("a forgotten call came back")
	}
}

func TestRepliesAreForgotten(t *testing.T) {
	t.Parallel()
	j := startJob(t, 4, hasty) // node 2 is not node 0's neighbour, so it gets no heartbeats
	for _, size := range []int{1, 1, 1, MaxHead / 2} {
		if err := checkEcho(j[0], 2, size); err != nil {
			t.Fatal(err)
		}
	}
	eventually(t, "little is kept", func() bool {
		p := j[2].peer(0)
		p.mu.Lock()
		defer p.mu.Unlock()
		for _, call := range p.calls {
			<-call.done
			return len(p.calls) == 1 && call.reply.size() < 100
		}
		return false
	})
}

func TestFenceWaitsForTheHandlerOrKeepsItFromStarting(t *testing.T) {
	j := startJob(t, 2, nil)
	var ended atomic.Int32
	started := make(chan struct{})
	bulkTest.Serve(j[1], func(t *Transfer) (Reply, error) {
		close(started)
		n, _ := t.Read(cut(make([]byte, t.Len)))
		time.Sleep(10 * time.Millisecond)
		ended.Add(1)
		return Reply{int64(n)}, nil
	})
	id := slotID{Bulk: bulkTest.name}
	c, s := rawBulk(t, j[0], 1, bulkTest)
	sendRaw(t, s, frame.Header{Kind: frame.Send, Numbers: Reply{1000}}, 300)
	<-started
	for transfer, want := range []outcome{1: {Final: true, Reply: Reply{300}}, 2: {}}[1:] {
		got, err := methodFence.Call(j[0], 1, fence{id, c.number, uint64(transfer + 1)})
		if got.Busy = false; err != nil || got != want || ended.Load() != 1 {
			t.Errorf("transfer %d: %+v, %v", transfer+1, got, err)
		}
	}

	// This fence overtakes its connection.
	if got, err := methodFence.Call(j[0], 1, fence{id, j[0].peer(1).dials.Load() + 1, 1}); got.Final || err != nil {
		t.Fatal(got, err)
	}
	_, s = rawBulk(t, j[0], 1, bulkTest)
	frame.Write(s, frame.Header{Kind: frame.Send}, nil)
	_ = s.Flush() // the connection may be closed already
	if _, err := frame.Read(s, new([]byte)); err == nil || ended.Load() != 1 {
		t.Errorf("a fenced connection was served: %v", err)
	}
}
