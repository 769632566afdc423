package transfer

import (
	"errors"

	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// share is the part of a transfer that one owner gets.
type share struct {
	proto.Message
	transfer *Transfer
	owner    int
	parts    [][]byte // each fragment's packed bytes, in the caller's buffer
	head     []byte
	task     func() // runs the share beside others

	end      int64 // of the furthest write that the owner has had
	notAtEnd bool  // it refused an append
	piped    int   // bytes taken from the pipe, or put in it
	applied  int   // of those taken
	err      error
}

// encode returns the head of a message with some of the share's fragments.
func (s *share) encode(flags proto.Flags, fragments []layout.Fragment) []byte {
	m := proto.Message{ID: s.ID, Flags: flags, Handle: s.Handle, Fragments: fragments}
	s.head = m.Encode(s.head[:0])
	return s.head
}

// write sends the share. The owner stops short if the connection is lost or it has no memory, and the
// rest is then sent again from that byte.
func (s *share) write() error {
	r, method := s.transfer.route, proto.Write
	if s.Flags&proto.Batched != 0 {
		method = proto.WriteBatch
	}
	for flags, fragments, parts := s.Flags, s.Fragments, s.parts; len(fragments) > 0; {
		count, mayWait, err := s.makeRoom(fragments)
		if err != nil {
			return err
		}
		reply, err := method.Send(r.sender.wire, s.owner, s.encode(flags|mayWait, fragments[:count]), parts[:count])
		done := s.account(reply)
		if err != nil {
			return err
		}
		if s.notAtEnd = flags&proto.AtEnd != 0 && done == 0 && s.end > fragments[0].Extent*r.extent+fragments[0].Runs[0].Off; s.notAtEnd {
			return nil
		} else if done > 0 {
			flags &^= proto.AtEnd
		}
		for ; count > 0 && done >= fragments[0].Len; count-- {
			done, fragments, parts = done-fragments[0].Len, fragments[1:], parts[1:]
		}
		if count > 0 {
			r.crowded.Store(true)
			fragments[0], parts[0] = proto.After(fragments[0], done), parts[0][done:]
		}
	}
	return nil
}

func (s *share) writeFromPipe() error {
	r := s.transfer.route
	s.piped, s.applied = 0, 0
	_, mayWait, err := s.makeRoom(s.Fragments)
	if err != nil {
		return err
	}
	s.piped = s.Fragments[0].Len
	reply, err := proto.Write.SendPipe(r.sender.wire, s.owner, s.encode(mayWait, s.Fragments), s.transfer.pipe, s.piped)
	if s.applied = s.account(reply); s.applied < s.piped {
		r.crowded.Store(true)
	}
	if errors.Is(err, wire.ErrNotSent) {
		return nil
	}
	return err
}

// makeRoom returns how many of some fragments to send now, and with which flag. While owners are short
// of memory a sender asks for room first, one fragment at a time. So it waits without a connection,
// which the fragments that will free the memory may need.
func (s *share) makeRoom(fragments []layout.Fragment) (count int, flags proto.Flags, err error) {
	r := s.transfer.route
	if s.owner == r.sender.node {
		return len(fragments), proto.MayWait, nil
	}
	if !r.crowded.Load() {
		return len(fragments), 0, nil
	}
	room := proto.Room{Extent: fragments[0].Extent, Len: int(fragments[0].End())}
	ample, err := proto.Ask(r.sender.wire, s.owner, s.ID, proto.Reserve, room)
	if ample {
		r.crowded.Store(false)
	}
	return 1, proto.MayWait, err
}

// account takes in an owner's reply to a write, and returns how many bytes it has applied.
func (s *share) account(reply wire.Reply) int {
	r := s.transfer.route
	s.end = reply[1]
	if r.NoteWrittenTo(s.owner); s.owner != r.sender.node {
		r.sender.sentTo[s.owner].Add(reply[0])
		r.sent.Add(reply[0])
	}
	return int(reply[0])
}

func (s *share) read() error {
	reply, err := proto.Read.Fetch(s.transfer.route.sender.wire, s.owner, s.encode(s.Flags, s.Fragments), s.parts)
	s.end = reply[1]
	return err
}

func (s *share) readToPipe() (err error) {
	var reply wire.Reply
	t := s.transfer
	s.piped, reply, err = proto.Read.FetchPipe(t.route.sender.wire, s.owner, s.encode(s.Flags, s.Fragments), t.pipe, s.parts[0])
	s.end = reply[1]
	return err
}
