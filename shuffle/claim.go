package shuffle

import (
	"slices"

	"github.com/lexfs/lexfs/internal/parallel"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// A handle whose small writes follow a pattern claims the bytes that it expects to write next. Their
// owners then have the claim recalled before anybody else reads or writes them, so a write inside a claim
// can wait in a batch and nobody can tell.
const (
	// The first claim is for firstClaim writes. Each next one is twice as long, up to maxClaim writes.
	firstClaim = 16
	maxClaim   = 1024
	// steadyAfter is how many writes must have been predicted before a claim is made.
	steadyAfter = 2

	// A handle has credit, which it pays for each claim and for each recall, and earns with each write that
	// a claim lets it batch. Other writes earn a little, so that one that has stopped claiming tries again.
	claimCost   = 4 * batchedGain
	batchedGain = 16
	maxDebt     = 16 * claimCost
)

// claim is a packed range of a pattern.
type claim struct {
	serial   uint64
	view     *layout.View
	from, to int64
	granted  bool
	owners   []int
}

// claims is the part of an outbox that claims. It is guarded by outbox.mu.
type claims struct {
	learner layout.Learner
	steady  int   // predicted writes in a row
	length  int64 // of the next claim, in writes
	debt    int
	held    []*claim      // in the order in which they were asked for
	spent   []*claim      // no longer used, and their owners have yet to be told
	working chan struct{} // closed when the goroutine that talks to the owners ends; nil if there is none
	stopped bool
}

// claimed takes note of a small write, and reports whether it lies in a claim. It needs o.mu.
func (o *outbox) claimed(off, n int64) (inside bool) {
	if o.steady++; !o.learner.Observe(off, n) {
		o.steady = 0
	}
	for _, c := range o.held {
		at := c.view.Below(off)
		inside = inside || c.granted && c.from <= at && at+n <= c.to && c.view.Below(off+n) == at+n
	}
	if o.debt = max(o.debt-1, 0); inside {
		o.debt = max(o.debt-batchedGain, 0)
	}
	if o.steady == 0 {
		o.length = firstClaim
		if !inside {
			o.spend(func(*claim) bool { return true })
		}
	}
	if o.steady < steadyAfter || o.debt+claimCost > maxDebt || o.stopped {
		return inside
	}

	// Claims are asked for one whole claim ahead, so that the writer does not catch up with them.
	view, next := o.learner.Next()
	from := next
	if last := len(o.held) - 1; last >= 0 && o.held[last].view == view {
		from = max(from, o.held[last].to-n) // they overlap, so that a write that straddles two lies in one
	}
	length := min(min(o.length*n, proto.MaxClaim), view.Len()-from)
	if from-next < length && length > n && o.working == nil {
		o.spend(func(c *claim) bool { return !inside && c.view != view || c.view == view && c.to < next })
		o.held = append(o.held, &claim{serial: o.handle.file.node.serials.Add(1), view: view, from: from, to: from + length})
		o.length, o.debt = min(2*o.length, maxClaim), o.debt+claimCost
		o.startWork(o.held[len(o.held)-1])
	}
	return inside
}

// spend stops using some claims. It needs o.mu.
func (o *outbox) spend(which func(*claim) bool) {
	o.held = slices.DeleteFunc(o.held, func(c *claim) bool {
		if !which(c) {
			return false
		}
		o.spent = append(o.spent, c)
		return true
	})
}

// startWork asks for a claim, if there is one, and then ends the spent ones, in the background. Only one
// goroutine does so at a time, so an owner never hears of a claim's end before the claim. It needs o.mu.
func (o *outbox) startWork(wanted *claim) {
	done := make(chan struct{})
	o.working = done
	go func() { // stop waits for it
		defer close(done)
		granted := wanted != nil && o.handle.requestClaim(wanted)
		o.mu.Lock()
		if granted {
			wanted.granted = true
		} else {
			o.spend(func(c *claim) bool { return c == wanted })
		}
		spent, delivered := o.spent, delivery(nil)
		if o.spent = nil; len(spent) > 0 {
			delivered = o.sendLocked()
		}
		o.mu.Unlock()

		delivered.wait()
		f := o.handle.file
		for _, c := range spent {
			_ = parallel.Each(c.owners, parallel.Peers, func(owner int) error { // a dead owner has failed the file
				return errorOf(proto.Ask(f.node.cfg.Wire, owner, f.id, proto.Unclaim, c.serial))
			})
		}
		o.mu.Lock()
		o.working = nil
		o.mu.Unlock()
	}()
}

// requestClaim reports whether every owner has granted its part of a claim.
func (h *Handle) requestClaim(c *claim) (granted bool) {
	f := h.file
	if !f.gate.TryRLock() { // a claim may bring in a new owner, which a truncate must not miss
		return false
	}
	defer f.gate.RUnlock()
	t := h.newTransfer()
	defer t.Done()
	if n := int(c.to - c.from); t.FitClaim(c.view, c.from, n) == n {
		c.owners, granted = t.Claim(c.serial, t.Cut(c.view, c.from, n))
	}
	return granted
}

// Recall has a node give up a claim that it holds on this owner's extents.
func (f *file) Recall(node int, serial uint64) error {
	return errorOf(proto.Ask(f.node.cfg.Wire, node, f.id, proto.Recall, serial))
}

// giveUpClaim returns when the owners have everything that was written under a claim, and nothing more
// will be. It depends on no rank. A claim that no handle holds may still have a batch on its way.
func (f *file) giveUpClaim(serial uint64) error {
	var deliveries []delivery
	for _, h := range f.allHandles() {
		o := &h.out
		o.mu.Lock()
		before := len(o.held)
		if o.spend(func(c *claim) bool { return c.serial == serial }); len(o.held) < before {
			o.debt, o.length = min(o.debt+claimCost, 2*maxDebt), firstClaim
		}
		// The goroutine that is ending spent claims has sent their batches already.
		delivered := o.inFlight[0]
		if slices.ContainsFunc(o.spent, func(c *claim) bool { return c.serial == serial }) {
			delivered = o.sendLocked()
		}
		o.mu.Unlock()
		deliveries = append(deliveries, delivered)
	}
	for _, d := range deliveries {
		d.wait()
	}
	return f.Err()
}

// stop ends the handle's claims, and returns when nothing of the outbox is still running.
func (o *outbox) stop() {
	for {
		o.mu.Lock()
		o.stopped = true
		o.spend(func(*claim) bool { return true })
		if o.working == nil && len(o.spent) > 0 {
			o.startWork(nil)
		}
		working, delivered := o.working, o.sendLocked()
		if o.timer != nil {
			o.timer.Stop()
		}
		o.mu.Unlock()
		if delivered.wait(); working == nil {
			return
		}
		<-working
	}
}
