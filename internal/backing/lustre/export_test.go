package lustre

import (
	"testing"
	"time"
)

// TrustDefaultsFor sets how long a directory's layout is kept, for one test.
func TrustDefaultsFor(t *testing.T, d time.Duration) {
	old := defaultsLifetime
	defaultsLifetime = d
	t.Cleanup(func() { defaultsLifetime = old })
}

var (
	DescribeDir = describeDir
	Vector      = vector
)
