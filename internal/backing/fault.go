package backing

// Op names a kind of backing call, for injecting faults.
type Op string

// The calls at which a fault can be injected.
const (
	OpOpen     Op = "open"
	OpRead     Op = "read"
	OpWrite    Op = "write"
	OpTruncate Op = "truncate"
	OpAllocate Op = "allocate"
	OpSync     Op = "sync"
	OpClose    Op = "close" // Flush too
	OpStat     Op = "stat"
	OpName     Op = "name" // any change to a directory
)

// Fault runs before each call, and may block. An error fails the call, except that io.ErrShortWrite
// makes a write take only half of its bytes, as the kernel may.
type Fault func(op Op, path string) error

func (f Fault) at(op Op, path string) error {
	if f == nil {
		return nil
	}
	return f(op, path)
}
