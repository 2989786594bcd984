// Finding the kernel that would take a call if ours were not there, whatever other libraries have done since.
// The dispatcher's lists of kernels are private, hence -fno-access-control.

#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace {

using Layer = c10::impl::AnnotatedKernel;

// An operator's kernels at one dispatch key. Each registration adds a layer on top.
struct Place {
  c10::OperatorHandle op;
  c10::DispatchKey key;

  const auto& layers_by_key() const { return op.operatorDef_->op.kernels_; }

  const Layer* top() const { return &layers_by_key().at(key).front(); }

  // In the dispatcher's order: the next layer, and then a kernel that stands for several keys. Null without either.
  const Layer* beneath(const Layer* own) const {
    const auto& layers = layers_by_key().at(key);
    auto layer = std::find_if(layers.begin(), layers.end(), [&](const Layer& one) { return &one == own; });
    if (layer != layers.end() && ++layer != layers.end()) return &*layer;
    using Key = c10::DispatchKey;
    for (const auto alias : {Key::CompositeExplicitAutogradNonFunctional, Key::CompositeExplicitAutograd,
                             Key::CompositeImplicitAutograd, Key::Autograd}) {
      const auto found = layers_by_key().find(alias);
      if (found != layers_by_key().end() && c10::isIncludedInAlias(key, alias)) return &found->second.front();
    }
    return nullptr;
  }
};

}  // namespace
