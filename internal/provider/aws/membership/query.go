package membership

import "strings"

// MaxBatch is the most values that EC2 takes in a filter.
const MaxBatch = 200

// A Query is one value of one DescribeInstances filter. A filter omits what it
// does not find, where one unknown ID in InstanceIds would fail the whole batch.
type Query struct {
	Filter Filter
	Value  string
	// ID is the instance that is expected to match, if one is. It is what to ask for when filters fail.
	ID string
}

// Conclusive reports whether no instance but ID could match.
func (q Query) Conclusive() bool { return q.Filter == byID }

// A Filter is the name of one of DescribeInstances' filters.
type Filter string

const (
	byID   Filter = "instance-id"
	byName Filter = "private-dns-name"
)

// ByID finds an instance by its ID.
func ByID(id string) Query { return Query{Filter: byID, Value: id, ID: id} }

// ByPrivateDNSName finds instances by name. Several may have held it, in turn or in other VPCs.
func ByPrivateDNSName(name string) Query { return Query{Filter: byName, Value: name} }

// ByTag finds instances by a tag.
func ByTag(key, value string) Query { return Query{Filter: Filter("tag:" + key), Value: value} }

// ValueOf returns what the filter compares for an instance.
func (f Filter) ValueOf(instance *Instance) string {
	switch f {
	case byID:
		return instance.ID
	case byName:
		return instance.PrivateDNSName
	}
	return instance.Tags[strings.TrimPrefix(string(f), "tag:")]
}
