package lustre

var (
	DescribeDir = describeDir
	Vector      = vector
)
