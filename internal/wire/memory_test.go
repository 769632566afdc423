package wire

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
)

func liveMemory() int64 {
	runtime.GC()
	runtime.GC() // pools empty in two steps
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return int64(m.HeapAlloc + m.StackInuse)
}

func TestInboundMemoryIsBounded(t *testing.T) {
	const nodes, callsEach, size, receive = 33, 4, 1 << 20, 4 << 20
	j := startJob(t, nodes, func(c *Config) { c.Receive = receive })
	var held, most atomic.Int64
	release := make(chan struct{})
	j.handle(methodTest, Data, func(r *Request) ([]byte, error) {
		if n := held.Add(int64(length(r.Payload))); n > receive {
			most.Store(n)
		}
		<-release
		held.Add(-size)
		return nil, nil
	})
	j.handle(methodOther, Backing, echo)
	payload := [][]byte{make([]byte, size)}
	before := liveMemory()
	var wg sync.WaitGroup
	for _, e := range j[1:] {
		for range callsEach {
			wg.Go(func() {
				if _, _, err := e.Call(Call{Method: methodTest, Payload: payload}); err != nil {
					t.Error(err)
				}
			})
		}
	}
	eventually(t, "every peer sends", func() bool { return held.Load() == receive && j[0].Stats().Connections >= nodes-1 })
	for _, e := range j[1:] {
		if err := e.Ping(0); err != nil {
			t.Errorf("the Control lane: %v", err)
		}
	}
	// Both ends of two connections for each peer are in this figure.
	grown := liveMemory() - before
	if t.Logf("%d KiB for each peer", (grown-receive)/nodes>>10); grown > receive+nodes*(768<<10) {
		t.Errorf("%d MiB in use with %d MiB on offer", grown>>20, (nodes-1)*callsEach*size>>20)
	}
	if _, n, err := j[1].Call(Call{Method: methodOther, Payload: payload, Into: [][]byte{make([]byte, size)}}); n != size {
		t.Errorf("the Backing lane: %v", err)
	}
	close(release)
	if wg.Wait(); most.Load() > 0 {
		t.Errorf("handlers held %d bytes", most.Load())
	}
}

func TestReleaseLetsMoreIn(t *testing.T) {
	const calls = 5
	j := startJob(t, 2, nil)
	var arrived, wg sync.WaitGroup
	arrived.Add(calls)
	j.handle(methodTest, Data, func(r *Request) ([]byte, error) {
		r.Release()
		arrived.Done()
		arrived.Wait()
		return r.Head, nil
	})
	for i := range byte(calls) {
		wg.Go(func() {
			head, _, err := j[0].Call(Call{To: 1, Method: methodTest, Head: []byte{i}, Payload: cut(make([]byte, MaxPayload))})
			if err != nil || head[0] != i {
				t.Errorf("call %d: %v, %v", i, head, err)
			}
		})
	}
	wg.Wait()
}

func TestReplyMemoryIsBounded(t *testing.T) {
	const calls, size = 8, MaxPayload / 2
	j := startJob(t, 2, nil)
	var asking, holding atomic.Int32
	release := make(chan struct{})
	j.handle(methodTest, Data, func(r *Request) ([]byte, error) {
		asking.Add(1)
		r.Reply(size)
		holding.Add(1)
		<-release
		return nil, nil
	})
	var wg sync.WaitGroup
	for i := range calls {
		wg.Go(func() {
			if _, n, err := j[i%2].Call(Call{To: 1, Method: methodTest, Into: cut(make([]byte, size))}); n != size {
				t.Error(err)
			}
		})
	}
	eventually(t, "all ask", func() bool { return asking.Load() == calls && holding.Load() >= 2 })
	if err := j[0].Ping(1); err != nil || holding.Load() != 2 {
		t.Errorf("%d replies hold memory: %v", holding.Load(), err)
	}
	close(release)
	wg.Wait()
}
