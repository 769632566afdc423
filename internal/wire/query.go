package wire

import "sync"

const (
	// After manyQueries to one peer, a connection for the rest pays for itself.
	manyQueries = 32
	// A longer reply than shortReply is asked for again, by a call.
	shortReply = 1 << 10
)

// NewQuery is NewMethod for a question that does no harm if it is asked twice, and that may be asked for each read
// of an application. Once a peer has had many they go as fetches, which cost much less CPU time than calls.
func NewQuery[Req, Rep any](name string) Method[Req, Rep] {
	return Method[Req, Rep]{name: register(name), fetch: NewBulk(name + ".fetch")}
}

var replyBuffers = sync.Pool{New: func() any { return &[][]byte{make([]byte, shortReply)} }}

// fetchReply reports whether the query was answered, and if so has filled rep or returns the error.
func (b *Bulk) fetchReply(e *Endpoint, to int, req []byte, rep any) (answered bool, err error) {
	if b == nil || to == e.cfg.Node || e.peer(to).queries.Add(1) <= manyQueries {
		return false, nil
	}
	parts := replyBuffers.Get().(*[][]byte)
	defer replyBuffers.Put(parts)
	reply, err := b.Fetch(e, to, req, *parts)
	if n := uint64(reply[0]); err == nil && n <= shortReply {
		return true, decode((*parts)[0][:n], rep)
	}
	return err != nil, err
}

// serveReplies answers the fetches of a query with its ordinary handler.
func (b *Bulk) serveReplies(e *Endpoint, method string) {
	b.Serve(e, func(t *Transfer) (Reply, error) {
		body, err := e.handle(method, t.From, t.Head)
		if err == nil && len(body) <= shortReply {
			err = t.Write([][]byte{body, padding[len(body):]})
		}
		return Reply{int64(len(body))}, err
	})
}

var padding [shortReply]byte
