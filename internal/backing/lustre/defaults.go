package lustre

import (
	"sync"
	"time"
)

// defaultsLifetime is how long a node trusts what it has read of a directory's layout. A change through the
// mount returns only after that long, so that every node's next file gets the new layout with no message sent.
var defaultsLifetime = 500 * time.Millisecond

// defaults keeps directories' layouts, each of which costs a request to the metadata server.
type defaults struct {
	mu      sync.Mutex
	expires time.Time
	byName  map[string]func() (lov, error)
}

func (d *defaults) get(dir string, read func() (lov, error)) (lov, error) {
	d.mu.Lock()
	if now := time.Now(); now.After(d.expires) {
		d.expires, d.byName = now.Add(defaultsLifetime), map[string]func() (lov, error){}
	}
	// The caller that makes an entry also runs it, or waits for it, so read never outlives its descriptor.
	if d.byName[dir] == nil {
		d.byName[dir] = sync.OnceValues(read)
	}
	once := d.byName[dir]
	d.mu.Unlock()
	return once()
}
