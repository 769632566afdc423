package checkpoint

import (
	"cmp"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/geometry"
	"github.com/lexfs/lexfs/internal/checkpoint/home"
	"github.com/lexfs/lexfs/internal/checkpoint/spans"
	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/shuffle"
)

// This file is what a handle that writes says to the home.

type shareState uint8

const (
	idle   shareState = iota // the home does not count the handle among the block's writers
	active                   // it does, and expects a hand-in
	paused                   // it does, and has all of the handle's writes
)

// A share is what one handle writes of one rank's block.
type share struct {
	rank, start int64 // start: of the block, in the file that the name stands for
	shape       *geometry.Block
	ticket      uint64
	state       shareState

	// These are set on registering, and last until the hand-in.
	hidden                  string
	file                    *shuffle.Handle // opened at the first write
	rivals                  []int
	size                    int64
	mode                    uint32
	known                   spans.Set // the bytes that have been written, by anyone
	written, wrong, private spans.Set
	sums                    description.Sums
	prefix                  []byte
}

func (b *Block) share(rank int64) (*share, error) {
	if s := b.shares[rank]; s != nil {
		return s, nil
	}
	shape, err := b.name.Array.Draft(rank)
	if err != nil {
		return nil, err
	}
	s := &share{rank: rank, shape: shape}
	if b.target.Rank == home.AllRanks {
		s.start = b.name.Array.Start(rank)
	}
	if b.shares == nil {
		b.shares = map[int64]*share{}
	}
	b.shares[rank] = s
	return s, nil
}

// resize creates or truncates the file.
func (b *Block) resize(r home.RegisterRequest) error {
	if b.name.Err != nil {
		return b.refuse()
	}
	for ; ; r.Collected = true {
		b.mu.Lock()
		err := b.handIn(home.AllRanks, home.Paused)
		var reply home.RegisterReply
		if err == nil {
			reply, err = b.register(b.target.Rank, r)
		}
		b.mu.Unlock()
		switch {
		case err != nil:
			return err
		case reply.Exists:
			return unix.EEXIST
		case reply.Ticket != 0 || len(reply.Rivals) == 0:
			return nil
		}
		if _, err := b.mount.collect(reply.Rivals, collectRequest{b.target, true}); err != nil {
			return b.mount.explain(b.path, err)
		}
	}
}

// register sends a request for one rank's block or a whole shared file, and makes the share active if the home
// takes the handle as a writer.
func (b *Block) register(rank int64, r home.RegisterRequest) (reply home.RegisterReply, err error) {
	r.Target, r.Handle = home.Target{Key: b.target.Key, Rank: rank}, b.id
	r.Mode, r.Digits, r.Real = b.mode, b.name.Digits, b.mount.knownReal(b.path)
	var s *share
	if rank != home.AllRanks {
		if s, err = b.share(rank); err != nil {
			return reply, b.lose(err)
		}
		if r.Ticket = s.ticket; s.ticket == 0 {
			r.Origin = b.origin(rank)
		} else {
			r.Origin.Line = b.caller.Line[:min(len(b.caller.Line), 1)]
		}
	}
	if reply, err = askHome(b.mount, methodRegister, r); errors.Is(err, wire.ErrDead) {
		return reply, b.lose(err)
	}
	b.reader.stale.Store(true)
	if err != nil || reply.Ticket == 0 {
		return reply, err
	}
	if s.ticket == 0 {
		b.remember(rank, r.Origin, reply.Fresh)
	}
	s.state, s.ticket, s.hidden, s.rivals = active, reply.Ticket, reply.Hidden, reply.Rivals
	s.known, s.size, s.mode, s.prefix = reply.Covered, reply.Size, reply.Mode, make([]byte, b.name.Array.Prefix)
	return reply, nil
}

// activate makes a share ready for writes.
func (b *Block) activate(rank int64) (*share, error) {
	if b.name.Err != nil {
		return nil, b.refuse()
	}
	if s := b.shares[rank]; s == nil || s.state != active {
		if _, err := b.register(rank, home.RegisterRequest{}); err != nil {
			return nil, err
		}
	}
	s := b.shares[rank]
	if s.file = b.hidden[s.hidden]; s.file == nil {
		file, err := b.mount.config.openHidden(b.name.Array, b.name.File, s.hidden, b.flags&(unix.O_SYNC|unix.O_DSYNC), 0)
		if err != nil {
			return nil, err
		}
		s.file, b.hidden[s.hidden] = file, file
	}
	return s, nil
}

// refuse fails the job for a write to a name outside the grid, whose data would be in no checkpoint.
func (b *Block) refuse() error {
	r := home.RefuseRequest{Target: b.target, Path: b.path, Cause: b.name.Err.Error()}
	if n := b.caller.Launch.Ranks; n > b.name.Array.Ranks() {
		r.Cause += fmt.Sprintf(": the launch has %d ranks", n)
	}
	if _, err := askHome(b.mount, methodRefuse, r); err != nil {
		_ = b.lose(b.name.Err)
	}
	return fmt.Errorf("%w: %w", b.name.Err, unix.EINVAL)
}

// lose fails the job for data that no home knows of, since applications ignore such errors.
func (b *Block) lose(err error) error {
	b.mount.config.Node.Report(b.name.File, fmt.Errorf("%s cannot be written: %s", b.path, err.Error()))
	return err
}

// pause hands in for another handle's sake. An error sticks to this one.
func (b *Block) pause(rank int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	_ = b.handIn(rank, home.Paused)
}

// signOff ends all the handle's shares. The home logs the cause of any error.
func (b *Block) signOff(e home.Ending) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.handIn(home.AllRanks, e)
}

// handIn delivers the writes to one block, or all, and tells the home of them and of the handle's error.
func (b *Block) handIn(rank int64, e home.Ending) error {
	b.setAside()
	var (
		first   error
		flushed *shuffle.Handle
	)
	for _, s := range b.shares {
		if s.state == idle || rank != home.AllRanks && s.rank != rank || e == home.Paused && s.state == paused {
			continue
		}
		if s.file != nil && s.file != flushed {
			flushed, b.err = s.file, cmp.Or(b.err, s.file.Close())
		}
		r := home.HandInRequest{Target: home.Target{Key: b.target.Key, Rank: s.rank}, Handle: b.id, Ticket: s.ticket,
			Written: s.written, Wrong: s.wrong, Sums: s.sums, Prefix: s.prefix, Private: s.private, Ending: e, Wait: !b.mount.config.Background}
		if b.err != nil {
			r.Failure = b.err.Error()
		}
		_, err := askHome(b.mount, methodHandIn, r)
		if *s = (share{rank: s.rank, start: s.start, shape: s.shape, ticket: s.ticket}); e == home.Paused {
			s.state = paused
		}
		// Wrong markers, the one complaint that a later write can mend, do not stick.
		if first = cmp.Or(first, err); err != nil && b.err == nil && !errors.Is(err, unix.EINVAL) {
			b.err = err
		}
		if errors.Is(err, wire.ErrDead) {
			_ = b.lose(err)
		}
	}
	if rank == home.AllRanks || rank == b.target.Rank {
		b.end.Store(0)
	}
	return cmp.Or(b.err, first)
}
