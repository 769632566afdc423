package shuffle

import (
	"errors"
	"math/rand/v2"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/layout"
)

// awaitClaims returns when the handle has the answer to any claim that it has asked for.
func awaitClaims(h *Handle) {
	h.out.mu.Lock()
	working := h.out.working
	h.out.mu.Unlock()
	if working != nil {
		<-working
	}
}

const stepRun, stepStride = 100, 300

// stepper writes a steady stride, and keeps the bytes that the file must have.
type stepper struct {
	*job
	handle *Handle
	want   []byte
	next   int64
}

// leaveInBatch writes until a write is waiting in a batch that no timer will send, and returns its offset.
func (s *stepper) leaveInBatch() (off int64) {
	for o := &s.handle.out; ; {
		p := noise(uint64(s.next), stepRun)
		off, s.next = s.next, s.next+stepStride
		s.want = append(append(s.want, make([]byte, off-int64(len(s.want)))...), p...)
		s.write(s.handle, off, p)
		awaitClaims(s.handle)
		o.mu.Lock()
		held := o.filling != nil
		if held {
			o.timer.Stop()
		}
		o.mu.Unlock()
		if held {
			return off
		}
		if off > 1000*stepStride {
			s.t.Fatal("steady writes are never batched")
		}
	}
}

func TestNobodyCanTellThatAWriteIsInABatch(t *testing.T) {
	for name, meet := range map[string]func(s *stepper, other *Handle, off int64){
		"read": func(s *stepper, other *Handle, _ int64) { s.expect(other, s.want) },
		"overwrite": func(s *stepper, other *Handle, off int64) {
			s.write(other, off+1, []byte("later"))
			copy(s.want[off+1:], "later")
		},
		"append": func(s *stepper, other *Handle, _ int64) {
			must(other.Append([]byte("end")))
			s.want = append(s.want, "end"...)
		},
		"size": func(s *stepper, other *Handle, _ int64) {
			if byName, byHandle := must(other.file.node.Stat("f")).Size, must(other.Size()); byName != int64(len(s.want)) || byHandle != byName {
				s.t.Errorf("the size is %d by name and %d by handle, not %d", byName, byHandle, len(s.want))
			}
		},
		"truncate": func(s *stepper, other *Handle, off int64) {
			s.check(other.Truncate(off + 1))
			s.want = s.want[:off+1]
		},
		"sync": func(s *stepper, other *Handle, _ int64) {
			s.check(other.Sync())
			s.expectStored("f", s.want)
		},
		"rename": func(s *stepper, other *Handle, _ int64) {
			s.check(other.file.node.Rename("f", "g", 0))
			s.expectStored("g", s.want)
			s.check(other.file.node.Rename("g", "f", 0))
		},
	} {
		t.Run(name, func(t *testing.T) {
			j := start(t, setup{nodes: 3, memory: 4 << 20, extent: 8 << 10})
			handles := append(j.openAll("f"), j.open(0, "f", os.O_RDWR))
			s := &stepper{job: j, handle: handles[0], next: 7}
			for _, other := range append(handles[1:], handles[0]) {
				meet(s, other, s.leaveInBatch())
			}
			s.leaveInBatch()
			j.release(handles...)
			j.expectStored("f", s.want)
		})
	}
}

func TestTwoNodesWithOnePatternKeepTheirOrder(t *testing.T) {
	j := start(t, setup{nodes: 2, memory: 4 << 20, extent: 8 << 10})
	handles, want := j.openAll("f"), make([]byte, 500*stepStride)
	for off := 0; off < len(want); off += stepStride {
		for i := range 2 {
			h, p := handles[(i+off/7000)%2], noise(uint64(off+i), stepRun)
			j.write(h, int64(off), p)
			awaitClaims(h)
			copy(want[off:], p)
		}
	}
	j.release(handles...)
	j.expectStored("f", want[:len(want)-stepStride+stepRun])
}

func TestSteadyWritesCostFewCallsAndRandomOnesNoMore(t *testing.T) {
	const writes = 4000
	r := rand.New(rand.NewPCG(1, 1))
	for name, c := range map[string]struct {
		offset func(i int64) int64
		most   float64 // calls for each write. Half of the writes are for the other node
	}{
		"a box":  {func(i int64) int64 { return 13 + i%8*4*512 + i/8%10*40*512 + i/80*500*512 }, 0.05},
		"random": {func(int64) int64 { return r.Int64N(writes) * 2048 }, 0.55},
	} {
		var calls atomic.Int64
		j := start(t, setup{nodes: 2, memory: 256 << 20, extent: 1 << 20, trace: func(int, int, string) { calls.Add(1) }})
		handles := j.openAll("f")
		for i := range int64(writes) {
			j.write(handles[0], c.offset(i), noise(1, 512))
			awaitClaims(handles[0])
			if o := &handles[0].out; o.timer != nil {
				o.timer.Stop() // however slow this machine is
			}
		}
		j.release(handles...)
		if got := float64(calls.Load()) / writes; got > c.most {
			t.Errorf("%s: %.3f calls for each write", name, got)
		}
	}
}

func TestTheDeathOfAClaimsHolderFailsTheFile(t *testing.T) {
	j := start(t, setup{nodes: 3, memory: 4 << 20, extent: 8 << 10, peerTimeout: 2 * time.Second})
	handles := j.openAll("f")
	holder := (handles[0].file.id.Home(3) + 1) % 3
	s := &stepper{job: j, handle: handles[holder]}
	off := s.leaveInBatch()
	j.kill(holder)
	if _, err := handles[(holder+1)%3].Read(layout.Identity, off, make([]byte, 1)); !errors.Is(err, unix.EIO) {
		t.Errorf("a read of bytes that died with their writer: %v", err)
	}
	if err := j.finish(); err == nil || !j.lists("f") {
		t.Errorf("the job ended with %v", err)
	}
}
